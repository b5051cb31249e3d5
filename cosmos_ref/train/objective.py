"""The losses: rectified flow on the noisy tokens, and cross-entropy on the reasoner's replies."""

from itertools import accumulate

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..model.network import Cosmos3
from ..model.rope import text_positions
from .attention import FlowAttention, TextAttention
from .batch import Batch, Dialogue, Flow, Stream

REPLY_WEIGHT = 0.25


def noised(stream: Stream, sigma: Tensor) -> Tensor:
    """Interpolate from clean values to noise by each example's `sigma`. Conditioning tokens stay clean."""
    level = sigma[..., None, None] * stream.noisy[:, None]
    return (1 - level) * stream.clean + level * stream.noise


class Objective(nn.Module):
    """Computes the losses, with one pass through each tower. It is the root module for FSDP."""

    def __init__(self, net: Cosmos3) -> None:
        super().__init__()
        self.net = net

    def _like_weights(self, x: Tensor) -> Tensor:
        return x.to(self.net.embed_tokens.weight)

    def _run_reasoner(self, prompts: list[list[int]], dialogues: list[Dialogue]) -> tuple[TextAttention, Tensor]:
        """Run the reasoner on all texts. Return its attention, which holds their keys and values, and reply logits."""
        net, texts = self.net, [*prompts, *(dialogue.ids for dialogue in dialogues)]
        lengths = [len(ids) for ids in texts]
        starts = [0, *accumulate(lengths)][len(prompts) : -1]
        positions = [*(text_positions(len(ids)) for ids in prompts), *(dialogue.positions for dialogue in dialogues)]
        attend = TextAttention(lengths, net.rope(torch.cat(positions)), net.generator.text_key_norms)
        x = net.embed_tokens(torch.tensor([token for ids in texts for token in ids], device=attend.real.device))
        vision_rows: list[int] = []
        replies: list[int] = []
        for start, dialogue in zip(starts, dialogues, strict=True):
            vision_rows += [start + row for row in dialogue.media_rows]
            replies += range(start + dialogue.reply_start - 1, start + len(dialogue.ids) - 1)
        deepstack_features = []
        if vision_rows:
            rows, media = torch.tensor(vision_rows, device=x.device), (d.media for d in dialogues if d.media)
            first, *deeper = (self._like_weights(torch.cat(each)) for each in zip(*media, strict=True))
            x = x.index_put((rows,), first)
            deepstack_features = [torch.zeros_like(x).index_put((rows,), extra) for extra in deeper]
        return attend, net.lm_head(net.reasoner(x, attend, deepstack_features)[replies])

    def _embed(self, flow: Flow) -> Tensor:
        """Embed a flow's noised tokens, and add the timestep embedding to those that are noisy."""
        net, noisy = self.net, flow.vision.noisy
        x = net.vision.embed(self._like_weights(noised(flow.vision, flow.sigma)), flow.domain)
        if flow.action is not None:
            assert net.action is not None and net.config.action_dim is not None
            raw = self._like_weights(noised(flow.action, flow.sigma))
            wide = F.pad(raw, (0, net.config.action_dim - raw.shape[-1]))
            x = torch.cat((x, net.action.embed(wide, flow.domain)), 2)
            noisy = torch.cat((noisy, flow.action.noisy))
        time = net.vision.time_embedder(1000 * flow.sigma.flatten().to(x.device)).to(x.dtype)
        return x + time.view(*x.shape[:2], 1, -1) * self._like_weights(noisy)[:, None]

    def _velocities(self, flow: Flow, hidden: Tensor) -> list[Tensor]:
        count = len(flow.vision.noisy)
        velocities = [self.net.vision.project_out(hidden[:, :, :count], flow.domain)]
        if flow.action is not None:
            assert self.net.action is not None
            width = flow.action.clean.shape[-1]
            velocities.append(self.net.action.project_out(hidden[:, :, count:], flow.domain)[..., :width])
        return velocities

    def predict(self, batch: Batch) -> tuple[list[list[Tensor]], Tensor]:
        """Return the predicted velocity of each flow's streams, and the concatenated logits of all reply tokens."""
        text, logits = self._run_reasoner([prompt for flow in batch.flows for prompt in flow.prompts], batch.dialogues)
        inputs = [self._embed(flow) for flow in batch.flows]
        shapes = [x.shape[:3] for x in inputs]
        places = [f.positions[:, None].expand(*s, 3).reshape(-1, 3) for f, s in zip(batch.flows, shapes, strict=True)]
        attend = FlowAttention(text, shapes, self.net.rope(torch.cat(places)))
        hidden = self.net.generator(torch.cat([x.flatten(0, 2) for x in inputs]), attend)
        flows = zip(batch.flows, hidden.split([*map(len, places)]), shapes, strict=True)
        return [self._velocities(flow, x.unflatten(0, shape)) for flow, x, shape in flows], logits

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Return the weighted terms of the loss by name: one for each flow, and one for the reasoner."""
        velocities, logits = self.predict(batch)
        losses = {}
        for flow, predicted in zip(batch.flows, velocities, strict=True):
            # A stream with no noisy token still adds a term of 0, so that its head has a gradient in every step.
            pairs = zip((flow.vision, flow.action), predicted, strict=False)
            terms = [_flow_loss(stream, velocity) for stream, velocity in pairs if stream is not None]
            losses[flow.name] = torch.stack(terms).sum() * flow.weight
        replies = [token for dialogue in batch.dialogues for token in dialogue.ids[dialogue.reply_start :]]
        reply_loss = REPLY_WEIGHT * F.cross_entropy(logits.float(), torch.tensor(replies, device=logits.device))
        return losses | {"reasoner": reply_loss}


def _flow_loss(stream: Stream, velocity: Tensor) -> Tensor:
    """Return the mean squared error of `velocity` over the stream's noisy tokens."""
    weights = stream.noisy / stream.noisy.sum().clamp(min=1)
    errors = (velocity.float() - (stream.noise - stream.clean).to(velocity.device)).square()
    return (errors.mean((0, 1, 3)) * weights.to(errors.device)).sum()
