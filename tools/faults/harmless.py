"""Changes that must raise no alarm."""

from .catalogue import IMAGE, KEYS, MLP, NATIVE, TEXT, mode
from .changes import Trial, configure, delete, edit, rename, weights

_CORE = [IMAGE, TEXT, NATIVE]
_BUDGET = "test_memory.py::test_budget[tiny-edge-text2image]"
_REVERSE = "def pytest_collection_modifyitems(items):\n    items.reverse()"
# This is not harmless in training: autograd then adds the three gradients in another order, and the gate says so.
_REORDERED = Trial(
    "q, k and v are projected in another order, in inference",
    [
        edit("model/tower.py", "q, k, v = (proj", "v, k, q = (proj"),
        edit("model/tower.py", "(self.q_proj, self.k_proj, self.v_proj)", "(self.v_proj, self.k_proj, self.q_proj)"),
    ],
    _CORE,
)

HARMLESS = [
    Trial("a module is renamed", [rename("text_key_norms", "prompt_key_norms")], [IMAGE, KEYS, _BUDGET]),
    Trial("a class is renamed", [rename("Vae", "Autoencoder")], [IMAGE, _BUDGET]),
    Trial(
        "an activation becomes a module",
        [
            edit("model/tower.py", MLP, "self.act(up).square() if"),
            edit("model/tower.py", "        self.up_proj = ", "        self.act = nn.ReLU()\n        self.up_proj = "),
        ],
        _CORE,
    ),
    _REORDERED,
    Trial(
        "RoPE is written with cat instead of roll",
        [edit("model/rope.py", "x.roll(x.shape[-1] // 2, -1)", "torch.cat(x.chunk(2, -1)[::-1], -1)")],
        _CORE,
    ),
    Trial(
        "the terms of guidance change places",
        [
            edit(
                "generate/guidance.py",
                "unconditional + (conditional - unconditional) * self.scale",
                "self.scale * (conditional - unconditional) + unconditional",
            )
        ],
        [IMAGE],
    ),
    Trial(
        "a PNG is compressed differently",
        [edit("tests/media.py", "[0]).save(path)", "[0]).save(path, compress_level=0)")],
        [mode("reasoner_image"), mode("image2video")],
    ),
    Trial(
        "a lossless video has another encoder preset",
        [edit("tests/media.py", '"ultrafast"', '"medium"')],
        [mode("reasoner_video")],
    ),
    Trial("the checkpoint is saved again with other metadata", [weights(len, {"note": "again"})], [*_CORE, KEYS]),
    Trial("there are three threads", [configure("import torch\ntorch.set_num_threads(3)")], _CORE),
    Trial("the tests run in reverse", [configure(_REVERSE)], _CORE),
    Trial(
        "other code draws from the global RNG",
        [edit("generate/reasoner.py", "    output: list[int] = []", "    torch.rand(3)\n    output: list[int] = []")],
        ["test_goldens.py::test_reasoner[tiny-edge-sampled]"],
    ),
]
_ALWAYS = [change for trial in HARMLESS if trial is not _REORDERED for change in trial.changes]
TOGETHER = Trial("all but the reordering at once, on the whole gate", _ALWAYS, [""])
LOST = "golden/tests/gate/test_op_goldens/*-float32?.json"
"""The goldens that `PARALLEL` deletes, for two workers to record again."""
PARALLEL = Trial(
    "two workers record at once, and nothing is lost",
    [delete(LOST)],
    ["test_op_goldens.py"],
    options=("-k", "float32", "-n2", "--snapshot-update"),
)
