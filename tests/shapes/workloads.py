from mlgo.options import ShapeOptions
from mlgo.shapes.workload import load_workload


def workload_of(sources, **flags):
    return load_workload(ShapeOptions(sources=sources, **flags))
