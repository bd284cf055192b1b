from torch import fx


def rewrite_for_cpu(module: fx.GraphModule) -> None:
    pass
