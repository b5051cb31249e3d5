"""Sets up base and head as git worktrees in a temporary folder. The user's checkout is only read."""

import os
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock, Timeout

_PREFIX, _LOCK = "regress-compare-", "lock"
# A git hook sets these, and they would point a worktree's commands at the user's own index.
_REPOSITORY_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_PREFIX")


def variables() -> dict[str, str]:
    """Return this process's environment variables, without those that tie git to one repository."""
    return {name: value for name, value in os.environ.items() if name not in _REPOSITORY_VARIABLES}


def git(folder: Path, *arguments: str | Path) -> str:
    """Run git in `folder`, without hooks, and return what it prints. Raise `ValueError` if it fails."""
    settings = ("-c", f"core.hooksPath={os.devnull}", "-c", "core.sparseCheckout=false", "--no-optional-locks")
    done = subprocess.run(["git", "-C", folder, *settings, *arguments], env=variables(), capture_output=True)
    if done.returncode:
        raise ValueError(f"git {arguments[0]}: {os.fsdecode(done.stderr).strip()}")
    return os.fsdecode(done.stdout).removesuffix("\n")


def listed(folder: Path, command: str, *arguments: str) -> list[str]:
    """Run a git command with `-z`, and return the entries that it lists."""
    return git(folder, command, "-z", *arguments).split("\0")[:-1]


def commit_of(checkout: Path, revision: str) -> str:
    try:
        return git(checkout, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
    except ValueError:
        raise ValueError(f"{checkout} has no commit {revision!r}; a shallow clone may need to fetch it") from None


@dataclass(frozen=True)
class Tree:
    """The worktree of one side, and the names of its files relative to `root`."""

    side: str
    """Either "base" or "head"."""
    root: Path
    commit: str
    files: list[str]


def _remove_finished_worktrees(checkout: Path) -> None:
    """Remove the worktrees of each comparison that has ended, even by a kill. A running one holds its lock."""
    for line in git(checkout, "worktree", "list", "--porcelain").split("\n"):
        root = Path(line.removeprefix("worktree "))
        if line.startswith("worktree ") and root.name in ("base", "head") and root.parent.name.startswith(_PREFIX):
            with suppress(Timeout, OSError, ValueError):
                if root.parent.exists():
                    with FileLock(root.parent / _LOCK, timeout=0):
                        shutil.rmtree(root.parent)
                git(checkout, "worktree", "remove", "--force", "--force", root)


def _check_out_base(checkout: Path, root: Path, commit: str) -> Tree:
    git(checkout, "worktree", "add", "--detach", root, commit)
    files = []
    for line in listed(root, "ls-files", "--stage"):
        details, _, name = line.partition("\t")
        mode, pinned, _ = details.split()
        files.append(name)
        if mode == "160000" and (checkout / name / ".git").exists():  # Clone a submodule from the user's copy.
            git(root, "clone", "--shared", "--no-checkout", checkout / name, root / name)
            git(root / name, "checkout", "--detach", pinned)
            files += [f"{name}/{file}" for file in listed(root / name, "ls-files")]
    return Tree("base", root, commit, files)


def _working_files(folder: Path) -> Iterator[str]:
    """Yield the tracked and untracked files, submodules included, but no ignored file or virtual environment."""
    names = dict.fromkeys(listed(folder, "ls-files", "--cached", "--others", "--exclude-standard"))
    environments = tuple(name.removesuffix("pyvenv.cfg") for name in names if name.endswith("/pyvenv.cfg"))
    for name in names:
        if name.startswith(environments):
            continue
        if (folder / name).is_symlink() or (folder / name).is_file():
            yield name
        elif (folder / name / ".git").exists():
            yield from (f"{name.rstrip('/')}/{file}" for file in _working_files(folder / name))


def _copy_head(checkout: Path, root: Path) -> Tree:
    """Copy the checkout's files as they are now, committed or not, so that the user may go on editing."""
    commit = commit_of(checkout, "HEAD")
    git(checkout, "worktree", "add", "--detach", "--no-checkout", root, commit)
    git(root, "read-tree", commit)
    files = list(_working_files(checkout))
    for name in files:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(checkout / name, root / name, follow_symlinks=False)
    return Tree("head", root, commit, files)


@contextmanager
def worktrees(checkout: Path, base: str, links: Sequence[str]) -> Iterator[tuple[Tree, Tree]]:
    """Yield the trees of base and head, and remove them afterwards.

    `links` are paths of the checkout that git ignores. Each tree gets a symbolic link to them.
    """
    _remove_finished_worktrees(checkout)
    with ExitStack() as stack:
        stack.callback(_remove_finished_worktrees, checkout)
        folder = Path(stack.enter_context(TemporaryDirectory(prefix=_PREFIX, ignore_cleanup_errors=True))).resolve()
        stack.enter_context(FileLock(folder / _LOCK))
        if folder.is_relative_to(checkout):
            raise ValueError(f"the temporary folder {folder.parent} lies in the checkout; set TMPDIR to another")
        trees = _check_out_base(checkout, folder / "base", base), _copy_head(checkout, folder / "head")
        for tree in trees:
            for name in links:
                if os.path.lexists(link := tree.root / name):
                    raise ValueError(f"--link is for paths that git ignores, and {tree.side} has {name} already")
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(checkout / name)
        yield trees


def changed_files(base: Tree, head: Tree) -> list[str]:
    def content(path: Path) -> str | bytes | None:
        if path.is_symlink():
            return str(path.readlink())
        return path.read_bytes() if path.is_file() else None

    names = sorted({*base.files, *head.files})
    return [name for name in names if content(base.root / name) != content(head.root / name)]
