"""Pretend GPUs: tensors that hold their values on the CPU, claim a card, and obey CUDA's rules on mixing devices.

They show no fault of speed, memory or kernels. Importing this registers a device type for the whole process,
so only a process of its own may do so: see `test_cards.py`.
"""

import contextlib

import torch
from accelerate.hooks import attach_align_device_hook_on_blocks
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("card")
torch._C._set_only_lift_cpu_tensors(True)
torch.accelerator.empty_cache = lambda: None

CPU = torch.device("cpu")
FIRST = torch.device("card", 0)
SECOND = torch.device("card", 1)
_COPYING = {"copy_", "_to_copy"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}


class OnCard(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, held, device):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset(), "dtype": held.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, held.shape, device=device, **layout)
        tensor.held = held
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return _dispatch(operator, args, kwargs or {})

    def tolist(self):
        return self.held.tolist()

    def __repr__(self):
        return f"{self.held!r} on {self.device}"

    def __deepcopy__(self, memo):
        twin = OnCard(self.held.clone(), self.device)
        return torch.nn.Parameter(twin, False) if isinstance(self, torch.nn.Parameter) else twin


def _common_device(values):
    """A number on the CPU goes with any device."""
    tensors = [leaf for leaf in pytree.tree_leaves(values) if isinstance(leaf, torch.Tensor)]
    devices = {tensor.device for tensor in tensors if tensor.dim() or not tensor.is_cpu}
    if len(devices) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, but found {sorted(map(str, devices))}")
    return devices.pop() if devices else CPU


def _result_device(operator, args, kwargs):
    name = operator.overloadpacket.__name__
    if name in _INDEXING:
        if any(index is not None and index.device not in (CPU, args[0].device) for index in args[1]):
            raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor")
        return _common_device([args[0], args[2:]])
    device = args[0].device if name in _COPYING else _common_device([args, kwargs])
    asked = torch.device(kwargs.get("device") or device)
    return FIRST if asked == torch.device("card") else asked


def _on_cpu(function, args, kwargs, device):
    args, kwargs = pytree.tree_map_only(OnCard, lambda tensor: tensor.held, (args, kwargs))
    if device.type != "card":
        return function(*args, **kwargs)
    output = function(*args, **kwargs | ({"device": CPU} if kwargs.get("device") else {}))
    return pytree.tree_map_only(torch.Tensor, lambda tensor: OnCard(tensor, device), output)


def _dispatch(operator, args, kwargs):
    leaves = pytree.tree_leaves((args, kwargs))
    if not any(isinstance(leaf, OnCard) or (isinstance(leaf, torch.device) and leaf.type == "card") for leaf in leaves):
        return operator(*args, **kwargs)
    device = _result_device(operator, args, kwargs)
    output = _on_cpu(operator, args, kwargs, device)
    return return_and_correct_aliasing(operator, args, kwargs, output) if device.type == "card" else output


class _Factories(TorchDispatchMode):
    """Sees the calls that make a tensor on a card from none that is there."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return _dispatch(operator, args, kwargs or {})


class _Attention(TorchFunctionMode):
    """Fused attention has no kernel for a new device type, so it is written out."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.nn.functional.scaled_dot_product_attention and isinstance(args[0], OnCard):
            options = dict(kwargs or {})
            mask = options.get("attn_mask")
            if mask is not None and mask.dtype == torch.bool:
                options["attn_mask"] = torch.zeros_like(mask, dtype=args[0].dtype).masked_fill(~mask, -torch.inf)
            return torch.ops.aten._scaled_dot_product_attention_math(*args, **options)[0]
        return function(*args, **kwargs or {})


@contextlib.contextmanager
def cards():
    with _Factories(), _Attention():
        yield


def place(module, device):
    for part in module.modules():
        for name, weight in [*part.named_parameters(recurse=False)]:
            setattr(part, name, torch.nn.Parameter(OnCard(weight.detach().cpu(), device), False))
        for name, buffer in [*part.named_buffers(recurse=False)]:
            setattr(part, name, OnCard(buffer.cpu(), device))
    return module


def spread(hf):
    """A Llama-like model as `device_map="auto"` leaves it, with all after its first block on the second card."""
    places = {f"model.{name}": SECOND for name, _ in hf.model.named_children() if name != "layers"}
    places |= {f"model.layers.{number}": SECOND for number in range(len(hf.model.layers))}
    places |= {"lm_head": SECOND, "model.embed_tokens": FIRST, "model.layers.0": FIRST}
    for path, device in places.items():
        place(hf.get_submodule(path), device)
    offload = dict.fromkeys(places, False)
    attach_align_device_hook_on_blocks(hf, places | {"": FIRST}, offload, skip_keys=hf._skip_keys_device_placement)
    hf.hf_device_map = places
    return hf
