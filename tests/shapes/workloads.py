from mlgo.options import ShapeOptions
from mlgo.shapes.sources import load_workload


def workload_of(sources, **flags):
    return load_workload(ShapeOptions(sources=sources, **flags))
