"""Which files are documentation, which lie beside the library, and which are the library's."""

import re
from pathlib import Path

from loaderbench.git import git, is_bare, listed

_PAGES = r"md|rst|txt|ipynb|html|css|js|bib|tex|po|png|jpe?g|gif|svg|ico|pdf"
_SERVICES = r"\.(gitlab-ci|travis|pre-commit-config|readthedocs)|\.?codecov|mkdocs|azure-pipelines"
# No code is expected to read these: documentation, and the settings of services and of git.
_PROSE = re.compile(
    rf"^(docs?|changes|changelog(\.d)?|news(fragments)?)/(.*\.({_PAGES})|(.*/)?(conf\.py|Makefile))$"
    r"|^\.(github|gitlab|circleci|vscode|binder)/"
    r"|^[^/]+\.(md|rst|ipynb)$"
    r"|^(AUTHORS|CHANGE(LOG|S)|CITATION|CODEOWNERS|COPYING|LICEN[CS]E|NOTICE)[^/]*(?<!\.py)$"
    r"|(^|/)README(\.(md|rst|txt))?$"
    r"|^\.(gitignore|mailmap|editorconfig|git-blame-ignore-revs)$"
    rf"|^({_SERVICES})\.ya?ml$"
)
# A case may use these, but none is expected to cover them.
_BESIDE = re.compile(
    r"^(test|docs?|examples?|benchmarks|\.[^/]+)(/|$)|(^|/)(tests/|(test_[^/]*|conftest)\.py$)"
    r"|^(Makefile|tox\.ini|noxfile\.py)$"
)


def is_prose(path: str) -> bool:
    """Tell whether a file is documentation or a workflow."""
    return bool(_PROSE.search(path))


def is_the_librarys(path: str) -> bool:
    """Tell whether a file is the library's, and no test, example or document."""
    return not (is_prose(path) or _BESIDE.search(path))


def only_prose_differs(clone: Path, base: str, head: str | None) -> bool:
    """Tell from git alone whether the revisions differ, and only in documentation and workflows.

    A head of None is the working tree. git's index is only read.
    """
    if head:
        changed = listed(clone, "diff-tree", "-r", "--name-only", base, head)
    elif is_bare(clone) or re.search(r"^[^H]", git(clone, "ls-files", "-v"), re.MULTILINE):
        return False  # git does not look for edits in some files
    else:
        changed = listed(clone, "diff-index", "--name-only", "--cached", base)
        changed += listed(clone, "ls-files", "--modified", "--others", "--exclude-standard")
    return bool(changed) and all(map(is_prose, changed))
