"""The text blocklist. A check takes time in proportion to the text, however long the lists are."""

import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from ..errors import InputError
from ..io import read_text

BUILT_IN = Path(__file__).with_name("words")
# What each character may stand for besides itself.
_DISGUISES = {"@": "ao", "*": "aeiouv", "$": "s", "l": "i", "u": "v", "v": "u"}
_DISGUISES |= {"0": "o", "1": "il", "3": "e", "4": "a", "5": "s", "7": "t"}
# (pattern, replacement) pairs that turn a plural into its singular.
_PLURALS: tuple[tuple[str, str], ...]
_PLURALS = ((r"(?<!s)s$", ""), (r"(s|x|z|ch|sh)es$", r"\1"), (r"ves$", "f"), (r"men$", "man"), (r"ies$", "y"))
_PLURALS += ((r"ives$", "ife"), (r"oes$", "o"), (r"^([ml])ice$", r"\1ouse"), (r"ee(t|th|se)$", r"oo\1"))
_PLURALS += ((r"children$", "child"), (r"people$", "person"), (r"^oxen$", "ox"))
# An apostrophe within a word stays with what follows it, so that "he'll" is never read as one word without it.
_WORD, _DISGUISED_WORD = (re.compile(rf"(?:(?<=\w)')?(?:{letter})+") for letter in (r"[^\W_]", r"[^\W_]|[@$*]"))
_TOKEN = re.compile(r"\w+|\S")


def _fold(text: str) -> str:
    """Return `text` without case, accents or Unicode presentation forms."""
    text = unicodedata.normalize("NFKD", text).casefold().replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    return "".join(c for c in text if not unicodedata.combining(c))


def _readings(text: str) -> set[str]:
    """Return `text` folded in two ways: without invisible characters, and with all but printable ASCII as spaces.

    Both are checked, since such a character may either split one word or separate two.
    """
    text = _fold(text)
    visible = "".join(c for c in text if c.isspace() or unicodedata.category(c) not in ("Cc", "Cf"))
    return {visible, re.sub(r"[^ -~]", " ", text)}


def _read_list(folder: Path) -> set[str]:
    """Return the folded entries of all the files in `folder`, which hold one entry a line."""
    files = [file for file in folder.iterdir() if not file.name.startswith(".")] if folder.exists() else []
    lines = [line for file in files if not file.is_dir() for line in read_text(file).splitlines()]
    if any(line.startswith("version https://git-lfs") for line in lines):
        raise InputError(f"{folder} holds a Git LFS pointer; run `git lfs pull`")
    return {" ".join(_fold(line).split()) for line in lines} - {""}


class Blocklist:
    """Refuses text that contains a listed word or phrase.

    Entries in `exact_match/` match as they are written. Entries in `custom/` also match in the plural, disguised ("0"
    for "o") or split, unless `whitelist/` lists them.
    """

    KINDS = ("custom", "whitelist", "exact_match")

    def __init__(self, folder: Path) -> None:
        custom, allowed, exact = (_read_list(folder / kind) for kind in self.KINDS)
        self.lists = sorted(custom - allowed), sorted(exact)
        words = {entry: _DISGUISED_WORD.findall(entry) for entry in sorted(custom - allowed)}
        self._custom = {"".join(parts): entry for entry, parts in words.items() if parts}
        self._prefixes = {joined[: end + 1] for joined in self._custom for end in range(len(joined))}
        self._span = max([2, *map(len, words.values())])
        self._exact = {tuple(_TOKEN.findall(entry)): entry for entry in sorted(exact)}
        if not self._custom and not self._exact:
            raise InputError(f"the blocklist in {folder} has no entry in custom/ or exact_match/")

    def __call__(self, text: str) -> str | None:
        """Return the reason why `text` is refused, or None if it passes."""
        for reading in sorted(_readings(text)):
            for entry in self._entries_in(reading):
                return f"the text matches the entry {entry!r}"
        return None

    def _entries_in(self, text: str) -> Iterator[str]:
        """Yield the entries that occur in the folded `text`."""
        tokens = _TOKEN.findall(text)
        for length in sorted(set(map(len, self._exact))):
            windows = zip(*(tokens[start:] for start in range(length)), strict=False)
            yield from (self._exact[window] for window in windows if window in self._exact)
        for words in {tuple(pattern.findall(text)) for pattern in (_WORD, _DISGUISED_WORD)}:
            forms = {word: {word, *(re.sub(*rule, word) for rule in _PLURALS)} for word in set(words)}
            for start in range(len(words)):
                spelt = {""}
                for word in words[start : start + self._span]:
                    if not (spelt := {longer for form in forms[word] for longer in self._extend(spelt, form)}):
                        break
                    yield from (self._custom[joined] for joined in sorted(spelt) if joined in self._custom)

    def _extend(self, spelt: set[str], word: str) -> set[str]:
        """Append each possible spelling of `word` to each prefix in `spelt`, and keep those that begin an entry."""
        for c in word:
            spelt = {start + letter for start in spelt for letter in c + _DISGUISES.get(c, "")} & self._prefixes
            if not spelt:
                break
        return spelt if word else set()
