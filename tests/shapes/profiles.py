"""GpuAcc profiles, written for this project from the format's description. None was recorded on a GPU."""


def entry(workload, guid, tensors, descriptor=(), dtype="Float32"):
    lines = [f'\t\t"Name": "{workload}Workload_Construct"', f'\t\t"GUID": "{guid}"']
    for key, shape in tensors.items():
        text = str(list(shape)).replace(" ", "")
        lines.append(
            f'\t\t"{key}": {{\n\t\t\t"Shape": "{text}",\n\t\t\t"DataType": "{dtype}",\n'
            f'\t\t\t"Num Dims": "{len(shape)}"\n\t\t}}'
        )
    lines += (f'\t\t"{key}" : "{value}"' for key, value in descriptor)
    return "\t{\n" + ",\n".join(lines) + "\n\t}"


def measurement(key, times):
    raw = ",\n".join(f"\t\t\t\t{time:.6f}" for time in times)
    return f'\t\t\t"{key}_#9": {{\n"type": "Measurement",\n"raw": [\n{raw}\n],\n"unit": "us"\n}}'


def event(key, guid, wall, kernels=()):
    timers = (measurement(f"OpenClKernelTimer/{i}: {name}", times) for i, (name, times) in enumerate(kernels))
    body = ",\n".join((measurement("Wall clock time", wall), *timers))
    return f'\t\t"{key}_Execute_#9": {{\n"GUID": "{guid}",\n"type": "Event",\n{body}\n}}'


def document(entries=(), events=()):
    parts = ['\t"Graph":[\n' + ",\n".join(entries) + "\n\t]"] if entries else []
    if events:
        parts.append('\t"inference_measurements_#7": {\n\t"Execute_#8": {\n' + ",\n".join(events) + "\n}\n}")
    return '{\n\t"ArmNN": {\n' + ",\n".join(parts) + "\n\t}\n}\n"
