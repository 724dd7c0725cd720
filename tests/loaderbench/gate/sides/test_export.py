"""Each side is what git says it is. A real checkout is the measure."""

import hashlib
import shutil

import pytest

from loaderbench.errors import UserError
from loaderbench.gate.sides import export, revisions
from loaderbench.gate.sides.read_only import Protection
from loaderbench.gate.sides.users import UsersRepository
from loaderbench.git import git

LOCAL = "-c", "protocol.file.allow=always"


@pytest.fixture
def repository(tmp_path, commit):
    def make(name, *versions):
        """With a commit for each dict of files."""
        (top := tmp_path / name).mkdir()
        git(top, "init", "--quiet")
        for files in versions:
            for file, text in files.items():
                (top / file).write_text(text)
            commit(top)
        return top

    return make


def side_of(clone, revision):
    return UsersRepository(clone, Protection((), ())).side(revision)


def files_in(top):
    paths = (path for path in top.rglob("*") if ".git" not in path.relative_to(top).parts)
    return {str(path.relative_to(top)): path.read_bytes() for path in paths if path.is_file()}


def exported(clone, revision):
    with side_of(clone, revision) as side:
        return files_in(side.folder)


def checked_out(clone, revision):
    shutil.rmtree(other := clone.with_name("checkout"), ignore_errors=True)
    git(clone, "clone", "--quiet", "--no-checkout", ".", str(other))
    git(other, "checkout", "--quiet", git(clone, "rev-parse", revision))
    git(other, *LOCAL, "submodule", "update", "--init", "--recursive")
    return files_in(other)


@pytest.fixture
def with_submodule(repository, commit):
    """Its last commit moves the submodule on, whose own submodule moves too."""
    deep = repository("deep", {"scale.txt": "1"}, {"scale.txt": "2"})
    inner, top = repository("inner", {"a.py": "old"}), repository("top", {"train.py": ""})
    git(inner, *LOCAL, "submodule", "add", str(deep), "deep")
    git(inner / "deep", "checkout", "--quiet", "HEAD~")
    commit(inner)
    git(top, *LOCAL, "submodule", "add", str(inner), "my lib")
    commit(top)
    git(inner / "deep", "checkout", "--quiet", "-")
    (inner / "a.py").write_text("new")
    commit(inner)
    git(top / "my lib", "pull", "--quiet", "--no-recurse-submodules")
    commit(top)
    git(top, *LOCAL, "submodule", "update", "--init", "--recursive")
    return top


@pytest.mark.parametrize("revision", ["HEAD", "HEAD~", "HEAD~2"])
def test_a_submodule_is_at_the_revisions_commit(with_submodule, revision):
    assert exported(with_submodule, revision) == checked_out(with_submodule, revision)


def test_the_working_tree_has_the_edits_in_a_submodule(with_submodule):
    (with_submodule / "my lib/a.py").write_text("edited")
    assert exported(with_submodule, None)["my lib/a.py"] == b"edited"
    assert exported(with_submodule, "HEAD")["my lib/a.py"] == b"new"


def test_a_submodule_that_was_removed_is_still_in_the_base(with_submodule, commit):
    git(with_submodule, "rm", "--quiet", "my lib")
    commit(with_submodule)
    assert exported(with_submodule, "HEAD~2") == checked_out(with_submodule, "HEAD~2")
    assert "my lib/a.py" not in exported(with_submodule, None)


def test_a_change_to_a_submodule_that_was_never_fetched_is_refused(with_submodule, tmp_path):
    git(with_submodule, "clone", "--quiet", ".", str(plain := tmp_path / "plain"))
    with side_of(plain, "HEAD~") as old, side_of(plain, "HEAD") as new, side_of(plain, None) as now:
        export.require_the_same_absent(new, now)
        with pytest.raises(UserError, match="submodule update --init"):
            export.require_the_same_absent(old, new)


def test_a_shallow_submodule_that_lacks_the_bases_commit_is_refused(with_submodule, tmp_path):
    inner = tmp_path / "inner"
    git(with_submodule, "clone", "--quiet", ".", str(plain := tmp_path / "plain"))
    git(plain, "clone", "--quiet", "--depth=1", inner.as_uri(), "my lib")
    with pytest.raises(UserError, match="my lib lacks the commit"):
        exported(plain, "HEAD~")


def pointer(content):
    key = hashlib.sha256(content).hexdigest()
    return key, f"version https://git-lfs.github.com/spec/v1\noid sha256:{key}\nsize 3\n"


def test_an_lfs_file_has_its_content_or_the_command_refuses(repository):
    (key, old), (_, new) = pointer(b"old"), pointer(b"new")
    attributes = "*.bin filter=lfs diff=lfs merge=lfs -text\n"
    top = repository("top", {".gitattributes": attributes, "a.bin": old}, {"a.bin": new})
    with pytest.raises(UserError, match="git lfs fetch origin HEAD~"):
        exported(top, "HEAD~")
    with pytest.raises(UserError, match="git lfs pull"):
        exported(top, None)
    (folder := top / ".git/lfs/objects" / key[:2] / key[2:4]).mkdir(parents=True)
    (folder / key).write_bytes(b"old")
    assert exported(top, "HEAD~")["a.bin"] == b"old"


def test_a_new_file_is_absent_from_the_base_and_ignored_data_is_on_both_sides(repository):
    top = repository("top", {".gitignore": "*.npy\n"})
    for name in "staged.json", "new.json", "new.py", "data.npy":
        (top / name).write_text("")
    git(top, "add", "staged.json")
    assert exported(top, "HEAD").keys() == {".gitignore", "data.npy"}
    assert exported(top, None) == files_in(top)


def test_attributes_act_as_in_a_checkout_and_not_as_in_an_archive(repository):
    attributes = "a.py export-ignore\nb.py export-subst\n*.txt eol=crlf\n"
    files = {".gitattributes": attributes, "a.py": "1", "b.py": "$Format:%H$", "c.txt": "1\n"}
    top = repository("top", files, {"a.py": "2", "c.txt": "2\n"})
    assert exported(top, "HEAD~") == checked_out(top, "HEAD~")


@pytest.mark.parametrize("flag", ["--assume-unchanged", "--skip-worktree"])
def test_an_edit_that_git_was_told_to_overlook_is_not_in_the_base(repository, flag):
    top = repository("top", {"settings.yaml": "committed"})
    git(top, "update-index", flag, "settings.yaml")
    (top / "settings.yaml").write_text("edited")
    assert exported(top, "HEAD") == {"settings.yaml": b"committed"}
    assert exported(top, None) == {"settings.yaml": b"edited"}


def test_a_linked_worktree_has_its_own_head_and_edits(with_submodule, tmp_path):
    git(with_submodule, "worktree", "add", "--detach", str(linked := tmp_path / "linked"), "HEAD~")
    git(linked, *LOCAL, "submodule", "update", "--init", "--recursive")
    (linked / "train.py").write_text("edited")
    assert exported(linked, "HEAD") == checked_out(with_submodule, "HEAD~")
    assert exported(linked, None) == files_in(linked)


def test_a_shallow_clone_gives_what_it_has_and_says_how_to_get_more(repository, tmp_path):
    top = repository("top", {"a.py": "1"}, {"a.py": "2"}, {"a.py": "3"})
    git(top, "clone", "--quiet", "--depth=2", top.as_uri(), str(shallow := tmp_path / "shallow"))
    assert exported(shallow, "HEAD~") == {"a.py": b"2"}
    with pytest.raises(UserError, match="--unshallow"):
        revisions.named(shallow, "HEAD~2", None)
