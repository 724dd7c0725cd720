"""Reading a git repository. Nothing here changes one."""

import io
import os
import subprocess
from pathlib import Path

from loaderbench.errors import UserError


def git(clone: Path, *args: str, check: bool = True) -> str:
    """Run git in `clone` itself, never in a repository around it, and return its output.

    A failure raises UserError, or without `check` gives the empty string.
    """
    return git_bytes(clone, *args, check=check).decode(errors="replace").rstrip("\n")


def git_bytes(clone: Path, *args: str, check: bool = True, stdin: bytes = b"") -> bytes:
    """Run git as `git` does, and return its output as it is."""
    hooks = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")  # set when a git hook calls us
    environment = {name: value for name, value in os.environ.items() if name not in hooks} | {
        "GIT_CEILING_DIRECTORIES": str(clone.resolve().parent),
        "GIT_OPTIONAL_LOCKS": "0",
    }
    if "modules" in clone.parts and (clone / "objects").is_dir():
        environment["GIT_WORK_TREE"] = "."  # git's folder for a submodule whose own may be gone
        environment["GIT_DIR"] = "."
    command = ["git", "-C", str(clone), *args]
    try:
        done = subprocess.run(command, env=environment, capture_output=True, input=stdin)
    except FileNotFoundError:
        raise UserError("git is not installed. Install it, and try again.") from None
    if done.returncode and check:
        cause = done.stderr.decode(errors="replace").strip()
        raise UserError(f"git {args[0]} failed in {clone}: {cause}")
    return b"" if done.returncode else done.stdout


def listed(clone: Path, command: str, *options: str) -> list[str]:
    """Run a git command that lists entries, such as ls-files, and return them unquoted."""
    return os.fsdecode(git_bytes(clone, command, "-z", *options)).split("\0")[:-1]


def write_blobs(clone: Path, blobs: list[tuple[str, str, Path]], folder: Path) -> None:
    """Write files from git's store into `folder`, as a checkout would.

    Each blob is given as its mode in git, its hash, and its path in `folder`.
    """
    converted = _converted(clone, [path for _, _, path in blobs])
    keys = "".join(f"{key}\n" for _, key, _ in blobs).encode()
    contents = io.BytesIO(git_bytes(clone, "cat-file", "--batch=%(objectsize)", stdin=keys))
    for mode, key, path in blobs:
        if not (size := contents.readline().strip()).isdigit():
            raise UserError(f"{clone} lacks a version of {path}. Fetch that commit in full.")
        content = contents.read(int(size) + 1)[:-1]
        if mode == "120000":
            place_in(folder, path).symlink_to(os.fsdecode(content))
        else:
            if path in converted:
                content = git_bytes(clone, "cat-file", "--filters", f"--path={path}", key)
            place_in(folder, path).write_bytes(content)
            (folder / path).chmod(0o755 if mode == "100755" else 0o644)


def _converted(clone: Path, paths: list[Path]) -> set[Path]:
    """Return the paths whose attributes change their content in a checkout.

    Files in Git LFS are left out, since converting them would download.
    """
    names = b"".join(os.fsencode(path) + b"\0" for path in paths)
    attributes = "filter", "ident", "working-tree-encoding", "eol"
    said = git_bytes(clone, "check-attr", "-z", "--stdin", *attributes, stdin=names, check=False)
    fields = os.fsdecode(said).split("\0")
    settings = zip(fields[0::3], fields[2::3], strict=False)
    return {
        Path(name) for name, value in settings if value not in ("unspecified", "unset", "lf", "lfs")
    }


def place_in(folder: Path, path: Path) -> Path:
    """Return `folder / path`, with its parents made. It refuses a path that leads outside."""
    if not (folder / path).resolve().is_relative_to(folder.resolve()):
        raise UserError(f"the path {path} leads out of the repository. Choose another revision.")
    (folder / path).parent.mkdir(parents=True, exist_ok=True)
    return folder / path


def is_bare(clone: Path) -> bool:
    return git(clone, "rev-parse", "--is-bare-repository") == "true"


def is_shallow(clone: Path) -> bool:
    return git(clone, "rev-parse", "--is-shallow-repository") == "true"


def branch(clone: Path) -> str:
    """Return the branch that is checked out, or HEAD when none is."""
    return git(clone, "symbolic-ref", "--short", "-q", "HEAD", check=False) or "HEAD"


def find(clone: Path, revision: str) -> str:
    """Return the full hash of a commit, or the empty string if the clone lacks it."""
    arguments = "--verify", "-q", "--end-of-options", f"{revision}^{{commit}}"
    return git(clone, "rev-parse", *arguments, check=False)


def resolve(clone: Path, revision: str) -> str:
    """Return the full hash of a commit that the user named, or raise UserError."""
    if commit := find(clone, revision):
        return commit
    fetch = "get the whole history: git fetch --unshallow" if is_shallow(clone) else "fetch it."
    raise UserError(
        f"there is no commit {revision!r} in {clone}. Check the spelling and the repository, "
        f"or {fetch}"
    )


def log(clone: Path, form: str, *paths: str) -> list[str]:
    """Return a line in git's format `form` for each first parent of HEAD, oldest first.

    If paths are given, only the commits that change one of them count.
    """
    options = "--first-parent", "--no-show-signature", "--reverse", f"--format={form}"
    return git(clone, "log", *options, "HEAD", "--", *paths).split("\n")


def first_parents(clone: Path, revisions: str) -> list[str]:
    """List the commits of a range, newest first. A merged branch counts as its merge."""
    return git(clone, "rev-list", "--first-parent", "--end-of-options", revisions, "--").split()


def commits_in(clone: Path, revisions: str) -> list[str]:
    """List the first parents of a range that the user named, which must be in HEAD's history."""
    try:
        commits = first_parents(clone, revisions)
    except UserError:
        raise UserError(
            f"{revisions!r} is no range of commits in {clone}. Write A..B, A^! for one commit, or "
            "A for all up to it. A shallow clone may need: git fetch --unshallow"
        ) from None
    first, dots, last = revisions.partition("..")
    if dots and not commits and first_parents(clone, f"{last.lstrip('.')}..{first}"):
        raise UserError(f"{revisions} is backwards. Name the older commit first: {last}..{first}")
    if not set(commits) <= set(first_parents(clone, "HEAD")):
        raise UserError(
            f"{revisions} has commits that are not in the first-parent history of HEAD in {clone}. "
            "Check out their branch, or use `loaderbench compare`."
        )
    return commits
