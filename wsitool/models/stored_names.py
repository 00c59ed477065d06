"""Decouple a module's attribute names from the tensor names in stored models."""

from collections.abc import Mapping
from functools import partial

from torch import Tensor, nn


def keep_stored_names(module: nn.Module, **stored_names: str) -> None:
    """Make `state_dict` write, and `load_state_dict` read, each attribute under its stored name.

    For example, `keep_stored_names(self, first_encoder="first")` in a module's `__init__`.
    """
    attribute_names = {stored: attribute for attribute, stored in stored_names.items()}
    save_hook = partial(_rename_keys, stored_names)
    load_hook = partial(_rename_keys, attribute_names)
    module.register_state_dict_post_hook(save_hook)  # type: ignore[no-untyped-call]
    module.register_load_state_dict_pre_hook(load_hook)  # type: ignore[no-untyped-call]


def _rename_keys(
    new_names: Mapping[str, str], _: nn.Module, tensors: dict[str, Tensor], prefix: str, *__: object
) -> None:
    """Rename, in place, the component that follows `prefix` in each key of `tensors`."""
    for key in [key for key in tensors if key.startswith(prefix)]:
        name, dot, suffix = key.removeprefix(prefix).partition(".")
        tensors[prefix + new_names.get(name, name) + dot + suffix] = tensors.pop(key)
