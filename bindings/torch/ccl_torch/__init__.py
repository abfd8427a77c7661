"""The torch.distributed back end "ccl", for CPU tensors. PyTorch finds it without an import."""

from typing import TYPE_CHECKING

# Importing PyTorch here would make it look for `register` before that is defined.
if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


def register() -> None:
    """Tells PyTorch the back end's name.

    `import torch` calls this in every program, so it must be quick and must not fail.
    """
    import torch.distributed as dist

    if dist.is_available() and "ccl" not in dist.Backend.backend_list:
        dist.Backend.register_backend("ccl", _create, extended_api=True, devices=["cpu"])
        if not hasattr(dist.distributed_c10d, "_get_default_backend_type_for_backend_config"):
            _keep_default_backends(dist.ProcessGroup)


def _create(*arguments: object) -> object:
    from .backend import create

    return create(*arguments)


def _keep_default_backends(group_class: type["ProcessGroup"]) -> None:
    """Undoes a side effect of registering, which would reach programs that do not use ccl.

    Once any back end is registered, older versions of PyTorch give a group such as "cpu:gloo" no
    default back end. They then warn, and some of the group's methods fail.
    """
    add_backend = group_class._register_backend
    defaults = (group_class.BackendType.GLOO, group_class.BackendType.CUSTOM)

    def add_and_set_default(group: "ProcessGroup", *arguments: object, **named: object) -> None:
        add_backend(group, *arguments, **named)
        kind = arguments[1] if len(arguments) > 1 else named["backend_type"]
        if kind in defaults and group._get_backend_name() == "undefined":
            group._set_default_backend(kind)

    group_class._register_backend = add_and_set_default
