"""Text to token ids and back, through the checkpoint's own tokenizer and chat template."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..io import parse, read_text


def _listed_eos_ids(root: Path) -> list[int]:
    """Return the EOS ids from the generation config or, if there is none, the model's config, as transformers does."""
    for path in filter(Path.is_file, (root / "generation_config.json", root / "config.json")):
        fields = parse(read_text(path), str(path))
        text = fields.get("text_config")
        listed = fields.get("eos_token_id", text.get("eos_token_id") if isinstance(text, dict) else None)
        if listed is None:
            return []
        ids = listed if isinstance(listed, list) else [listed]
        if not all(type(number) is int for number in ids):
            raise InputError(f"{path}: eos_token_id must be a token id or a list of them, not {listed!r:.60}")
        return ids
    return []


class Tokenizer:
    def __init__(self, root: Path) -> None:
        """`root` is a published folder, or one that holds the tokenizer's files itself."""
        from transformers import AutoTokenizer

        folder = root / "text_tokenizer" if (root / "text_tokenizer").is_dir() else root
        if not (folder / "tokenizer_config.json").is_file():
            raise InputError(f"{root} has no tokenizer: expected text_tokenizer/tokenizer_config.json")
        try:
            self.inner = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
        except Exception as error:  # The tokenizers library raises bare Exceptions.
            raise InputError(f"cannot load the tokenizer in {folder}: {error}") from None
        if not self.inner.chat_template and (template := root / "chat_template.jinja").is_file():
            self.inner.chat_template = read_text(template)
        if not self.inner.chat_template and (legacy := root / "chat_template.json").is_file():
            self.inner.chat_template = parse(read_text(legacy), str(legacy)).get("chat_template")
        if not self.inner.chat_template or self.inner.eos_token_id is None:
            raise InputError(f"the tokenizer in {folder} needs a chat template and an eos token")
        self.eos: int = self.inner.eos_token_id
        self.stop_ids = {self.eos, *_listed_eos_ids(root)}
        """The tokens that end a reply."""

    def render(self, content: str | list[dict[str, Any]], system: str | None = None) -> str:
        """Apply the chat template to one user turn, and return the text up to the opening of the assistant's reply."""
        turns: list[dict[str, Any]] = [{"role": "system", "content": system}] if system else []
        turns.append({"role": "user", "content": content})
        try:
            return self.inner.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
        except Exception as error:  # A template can raise anything.
            raise InputError(f"the checkpoint's chat template failed: {error}") from None

    def chat(self, text: str, system: str | None = None) -> list[int]:
        """Return the token ids of `text` as one user turn in the chat template."""
        return self.inner.encode(self.render(text, system), add_special_tokens=False, verbose=False)

    def generation_prompt(self, text: str, system: str | None = None) -> list[int]:
        """Return the token ids of a prompt for the generation tower: a chat turn, EOS and <|vision_start|>."""
        start = self.inner.convert_tokens_to_ids("<|vision_start|>")
        if start is None or start == self.inner.unk_token_id:
            raise InputError("the tokenizer has no <|vision_start|> token, which generation needs")
        return [*self.chat(text, system), self.eos, start]

    def text(self, ids: Sequence[int]) -> str:
        """Decode token ids to text, without special tokens or surrounding whitespace."""
        return self.inner.decode(ids, skip_special_tokens=True).strip()
