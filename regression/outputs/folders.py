"""Lists the contents of an output folder: its files, and the records of its samples."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from .._internal.files import files_under
from .decoding import file_md5
from .upstream import NOT_RESULTS, RECORD, SampleRecord

IGNORED = ("*.log", ".*", "*/.*")


@dataclass
class Folder:
    files: dict[str, Path] = field(default_factory=dict)
    records: dict[str, SampleRecord] = field(default_factory=dict)
    """Each sample's record, by the prefix of its files' names: `name/`, or "" for the folder itself."""
    absent: list[str] = field(default_factory=list)
    """Files that a record lists, and that are not there."""
    left_out: list[str] = field(default_factory=list)
    """Files that match an ignore pattern."""

    @classmethod
    def read(cls, root: Path, ignore: Iterable[str] = ()) -> "Folder":
        """List a folder, without logs, hidden files and what matches `ignore`.

        If it holds sample records, their timings, arguments and pickles are left out too.
        """
        if not root.is_dir():
            raise ValueError(f"{root} is not a folder")
        paths = files_under(root)
        patterns = [*IGNORED, *ignore]
        if any(path.name == RECORD for path in paths.values()):
            patterns += [*NOT_RESULTS, *(f"*/{pattern}" for pattern in NOT_RESULTS)]

        def is_ignored(name: str) -> bool:
            return any(fnmatchcase(name, pattern) for pattern in patterns)

        folder = cls()
        for name, path in paths.items():
            if is_ignored(name):
                folder.left_out.append(name)
            elif not path.exists():
                raise ValueError(f"{path} is a broken link")
            elif path.name == RECORD:
                folder.records[name.removesuffix(RECORD)] = SampleRecord.read(path)
            else:
                folder.files[name] = path
        listed = (prefix + file for prefix, record in folder.records.items() for file in record.files)
        folder.absent = [name for name in listed if name not in paths and not is_ignored(name)]
        return folder

    def record_of(self, name: str) -> SampleRecord | None:
        """Return the record that lies in the same folder as this file, if there is one."""
        return self.records.get(name[: name.rfind("/") + 1])

    def matches_its_record(self, name: str) -> bool:
        """Whether the file's record has digests from before encoding, and the file is still as it was written."""
        record = self.record_of(name)
        return bool(record and record.md5 and record.file_md5.get(self.files[name].name) == file_md5(self.files[name]))
