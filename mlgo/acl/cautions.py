"""What whoever deploys an entry's trees should be told. Needs no numpy, so that export starts at once."""

from mlgo.acl import advice
from mlgo.acl.obeys import crash, obeyed
from mlgo.gemm.config import from_leaf
from mlgo.heuristics.deferring import deferring_leaves
from mlgo.heuristics.model import Entry
from mlgo.heuristics.tree import leaves


def export_warnings(entry: Entry) -> list[str]:
    """Nothing unless ACL may read the trees."""
    if not entry.forest or not entry.acl_may_read:
        return []
    lines = advice.warnings(entry.ip, entry.dtype, entry.setup, defers=entry.forest.may_defer(entry.dtype))
    configs = {from_leaf(s, leaf.value) for s, tree in entry.forest.configs.items() for leaf in leaves(tree)}
    configs -= {from_leaf(*leaf) for leaf in deferring_leaves(entry.dtype).configs.items()}
    if ignored := [config for config in configs if not obeyed(config, entry.dtype)]:
        outcome = "crash on" if any(crash(config, entry.dtype) for config in ignored) else "ignore"
        lines.append(
            f"the {entry.dtype} trees were trained for mlgo, and ACL would {outcome} some of their answers "
            "(`mlgo check` lists them): if ACL is to read the file, use `mlgo train --for acl`"
        )
    if any(config.export_cl_image for config in configs):
        lines.append(
            f"some {entry.dtype} leaves read the weights as an image, which fails ACL's validation where "
            "the right operand is not constant: for such an application, use `mlgo train --no-images`"
        )
    return lines
