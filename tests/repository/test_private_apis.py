"""Private APIs of other libraries are used only in the compat modules, and each of them still exists."""

import ast
import re
from functools import reduce
from importlib import import_module
from pkgutil import resolve_name

import pytest
import torch
from torch import nn

from tests.support import ROOT

COMPAT = ["regression/_internal/torch_compat.py", "regression/_internal/pytest_compat.py", "cosmos_ref/_compat.py"]
SOURCES = sorted(path for package in ("regression", "cosmos_ref") for path in (ROOT / package).rglob("*.py"))
OURS = ("regression", "cosmos_ref")
# Documented by Python or PyTorch, in spite of the underscore.
PUBLIC = {"_exit", "_replace", "_asdict", "_fields"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in PUBLIC


def parsed(path):
    return list(ast.walk(ast.parse(path.read_text("utf-8"))))


def imports(nodes):
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def private_uses(path):
    """Private imports, and private attributes that the file does not define itself."""
    nodes = parsed(path)
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    own |= {node.attr for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)}
    own |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    found = {name for name in imports(nodes) if not name.startswith(OURS) and any(map(is_private, name.split(".")))}
    for node in nodes:
        if isinstance(node, ast.Attribute) and is_private(node.attr) and node.attr not in own:
            found.add(ast.unparse(node))
    # An ATen op is named by its schema, whatever its spelling, and the table of rules must list each.
    return {name for name in found if not re.match(r"(torch\.ops\.)?(aten|c10d|prims)\.", name)}


def test_only_the_compat_modules_use_private_apis():
    others = [path for path in SOURCES if path.relative_to(ROOT).as_posix() not in COMPAT]
    assert {str(path): uses for path in others if (uses := private_uses(path))} == {}


def wan_convolution():
    from diffusers.models.autoencoders.autoencoder_kl_wan import WanCausalConv3d

    return WanCausalConv3d(1, 1, 1)


def sound_tokenizer():
    from cosmos_ref.checkpoint.extras import match_sound
    from cosmos_ref.checkpoint.source import find_checkpoint

    (tokenizer,) = match_sound(find_checkpoint("tiny-nano"), "float32").module.children()
    return tokenizer


# An example of what each name stands for, where a compat module uses a private attribute of an argument.
OWNERS = {
    "op._schema op._op_dk": lambda: torch.ops.aten.add.Tensor,
    "op.prim_impl": lambda: torch.ops.prims.neg.default,
    "module._modules module._non_persistent_buffers_set": nn.Module,
    "module._weight_bias": lambda: torch.ao.nn.quantized.modules.linear.LinearPackedParams,
    "module._weight": lambda: torch.ao.nn.quantized.modules.embedding_ops.EmbeddingPackedParams,
    "tensor._indices tensor._values": lambda: torch.Tensor,
    "layer._conv_forward": lambda: nn.Conv2d,
    "layer._padding": wan_convolution,
    "tokenizer._hop_size": sound_tokenizer,
    "kind._from_config": lambda: import_module("transformers").PreTrainedModel,
    "eval_frame._callback_from_stance": lambda: import_module("torch._dynamo.eval_frame"),
    "nn.modules.module._global_forward_hooks_with_kwargs": lambda: nn,
    "mode._should_skip_dynamo": lambda: torch.utils._python_dispatch.TorchDispatchMode,
    "shapes.use_duck_shape": lambda: import_module("torch.fx.experimental._config"),
    "config.recompile_limit": lambda: import_module("torch._dynamo.config"),
    "collector._getobj": lambda: pytest.Module,
}
OWNER_OF = {name: owner for names, owner in OWNERS.items() for name in names.split()}


@pytest.mark.parametrize("name", sorted({*OWNER_OF}.union(*(private_uses(ROOT / path) for path in COMPAT))))
def test_a_private_api_still_exists(name):
    import_module("torch._dynamo")
    if name in OWNER_OF:
        reduce(getattr, name.split(".")[1:], OWNER_OF[name]())
    else:
        assert name.startswith("torch."), f"add {name} to OWNERS"
        resolve_name(name)


def test_pytest_still_tells_which_fixtures_a_test_declares(request, tmp_path):
    from regression._internal.pytest_compat import fixture_definitions

    assert [x.argname for x in fixture_definitions(request.node, "tmp_path")] == ["tmp_path"], (
        "Item._fixtureinfo is gone"
    )
