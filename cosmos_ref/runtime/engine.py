"""Runs samples on loaded components: guardrails, then one of the two pipelines, then guardrails again."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory

from torch import nn

from regression.environment import Environment, environment

from ..errors import InputError
from ..generate.prompt_cache import PromptKVCache
from ..model.network import Cosmos3
from ..outputs.results import Result
from ..plan import Plan, resolve, with_seeds
from ..samples.download import with_local_media
from ..samples.schema import Sample, mode_defaults
from .components import Components
from .device import inference_context, pick_device
from .pipelines import DiffusionPipeline, OnStep, Outputs, TextPipeline, Timer


class Engine:
    """A loaded model. `cosmos_ref.load` makes one, and `run` and `run_batch` return results in memory."""

    def __init__(self, plan: Plan, prune_to_samples: bool = False) -> None:
        """Load the components that `plan` calls for.

        `prune_to_samples` also drops the submodules that the plan's samples do not use and, on CPU, memory-maps the
        weights. Only those samples may then run, and no other code may touch the weights.
        """
        self.device = pick_device(plan.settings.device, plan.dims.world_size)
        if plan.settings.use_cuda_graphs and self.device.type != "cuda":
            raise InputError("--use-cuda-graphs needs a CUDA device; on CPU, there is --use-torch-compile")
        self.components = Components(plan, self.device, prune_to_samples)

    @property
    def plan(self) -> Plan:
        """The checkpoint, the settings and the parts that were loaded."""
        return self.components.plan

    @property
    def model(self) -> Cosmos3:
        """The network: both towers and their heads."""
        return self.components.model

    @property
    def weights(self) -> dict[str, str]:
        """The digest of the weights of each loaded part, by the part's name."""
        return self.components.weights

    def resident(self) -> dict[str, nn.Module]:
        """Return every module that is loaded."""
        return self.components.resident()

    def environment(self) -> Environment:
        """Describe the machine, and torch's settings as they are while a sample runs."""
        with self._inference():
            return environment(self.device)

    def run(self, sample: Sample) -> Result:
        """Make one output, with the sample's own seed."""
        return self.run_batch([sample])[0]

    def run_batch(
        self,
        samples: Sequence[Sample],
        on_step: OnStep = lambda: None,
        timer: Timer = nullcontext,
        prompt_cache: PromptKVCache | None = None,
    ) -> list[Result]:
        """Make one output for each sample, batching their forwards.

        `on_step` is called after each denoising step or token of each sample. Pass the same `prompt_cache` to
        consecutive calls to reuse the keys and values of the prompts that they have in common.
        """
        if any(sample.num_outputs != 1 for sample in samples):
            raise InputError("the engine makes one output for each sample; for num_outputs, call infer")
        components = self.components
        results = [Result(resolve(sample, self.plan.checkpoint)) for sample in with_seeds(samples)]
        with components.replica.sharing_errors():
            for result in results:
                self._guard_prompts(result)
        reasoning = [result for result in results if result.sample.model_mode == "reasoner"]
        generating = [result for result in results if result.sample.model_mode != "reasoner"]
        diffusion = DiffusionPipeline(components, prompt_cache or PromptKVCache(self.model))
        for pipeline, group in ((TextPipeline(components), reasoning), (diffusion, generating)):
            if group:
                self._run_pipeline(group, pipeline, on_step, timer)
        with components.replica.sharing_errors():
            components.check_files()
            for result in results:
                self._guard_outputs(result)
        return results

    def _inference(self) -> AbstractContextManager[None]:
        is_portable = self.plan.settings.numerics == "portable"
        return inference_context(self.device, is_portable=is_portable, is_sharded=self.components.shards is not None)

    def _run_pipeline(
        self,
        results: list[Result],
        pipeline: Callable[[list[Sample], OnStep, Timer], list[Outputs]],
        on_step: OnStep,
        timer: Timer,
    ) -> None:
        """Run the results' samples through a pipeline, and give each result its outputs."""

        def after_step() -> None:
            if self.components.replica.size == 1:  # A rank that raised here would leave the others waiting.
                self.components.check_files()
            on_step()

        with TemporaryDirectory() as downloads, self._inference():
            samples = [with_local_media(result.sample, Path(downloads, str(i))) for i, result in enumerate(results)]
            try:
                every_output = pipeline(samples, after_step, timer)
            except FloatingPointError:
                self.components.check_files()  # If the weights were overwritten, that is the error to report.
                raise
        for result, outputs in zip(results, every_output, strict=True):
            result.outputs = outputs
            if "sound" in outputs:
                result.sound_rate = self.components.sound_tokenizer.rate

    def _guard_prompts(self, result: Result) -> None:
        """Run the text guardrails on the prompt, and on the negative prompt unless it is the mode's default."""
        sample = result.sample
        self._guard_text(result, sample.prompt)
        if sample.negative_prompt != mode_defaults(sample.model_mode).get("negative_prompt", ""):
            self._guard_text(result, sample.negative_prompt)

    def _guard_outputs(self, result: Result) -> None:
        if "reasoner_text" in result.outputs:
            self._guard_text(result, result.outputs["reasoner_text"])
        elif guardrails := self.components.guardrails:
            with self._inference():
                result.outputs["vision"], ran = guardrails.filter_frames(result.outputs["vision"])
            result.guardrails += ran

    def _guard_text(self, result: Result, text: str) -> None:
        if guardrails := self.components.guardrails:
            result.guardrails = [*dict.fromkeys(result.guardrails + guardrails.check_text(text))]
