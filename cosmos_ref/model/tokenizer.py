"""Text to token ids and back, through the checkpoint's own tokenizer and chat template."""

from collections.abc import Sequence
from pathlib import Path

from ..errors import InputError
from ..samples.files import parse, read_text


class Tokenizer:
    def __init__(self, root: Path) -> None:
        """`root` is a published folder, or one that holds the tokenizer's files itself."""
        from transformers import AutoTokenizer

        folder = root / "text_tokenizer" if (root / "text_tokenizer").is_dir() else root
        if not (folder / "tokenizer_config.json").is_file():
            raise InputError(f"{root} has no tokenizer: expected text_tokenizer/tokenizer_config.json")
        try:
            self._inner = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
        except Exception as error:  # The tokenizers library raises bare Exceptions.
            raise InputError(f"cannot load the tokenizer in {folder}: {error}") from None
        if not self._inner.chat_template and (template := root / "chat_template.jinja").is_file():
            self._inner.chat_template = read_text(template)
        if not self._inner.chat_template and (legacy := root / "chat_template.json").is_file():
            self._inner.chat_template = parse(read_text(legacy), str(legacy)).get("chat_template")
        if not self._inner.chat_template or self._inner.eos_token_id is None:
            raise InputError(f"the tokenizer in {folder} needs a chat template and an eos token")
        self.eos: int = self._inner.eos_token_id

    def chat(self, text: str) -> list[int]:
        """One user turn, then the opening of the reply."""
        turns = [{"role": "user", "content": text}]
        return self._inner.apply_chat_template(turns, add_generation_prompt=True, return_dict=False)

    def generation_prompt(self, text: str) -> list[int]:
        start = self._inner.convert_tokens_to_ids("<|vision_start|>")
        if start is None or start == self._inner.unk_token_id:
            raise InputError("the tokenizer has no <|vision_start|> token, which generation needs")
        return [*self.chat(text), self.eos, start]

    def text(self, ids: Sequence[int]) -> str:
        return self._inner.decode(ids, skip_special_tokens=True).strip()
