"""Local copies of the scripts and styles that asv's page loads from the internet."""

import re
import shutil
import subprocess
import tarfile
from pathlib import Path

from loaderbench.errors import UserError
from loaderbench.folders import build_once, cache_root, digest

# The file name in asv's link: the npm package, and the file in it that stands in.
FILES = {
    "jquery-3.3.1.min.js": ("jquery@3.3.1", "dist/jquery.min.js"),
    "jquery.flot.min.js": ("flot@0.8.3", "jquery.flot.js"),
    "jquery.flot.time.min.js": ("flot@0.8.3", "jquery.flot.time.js"),
    "jquery.flot.selection.min.js": ("flot@0.8.3", "jquery.flot.selection.js"),
    "jquery.flot.categories.min.js": ("flot@0.8.3", "jquery.flot.categories.js"),
    "jquery.flot.orderBars.js": ("flot-orderbars@1.0.0", "js/jquery.flot.orderBars.js"),
    "stupidtable.min.js": ("stupid-table-plugin@1.1.3", "stupidtable.min.js"),
    "md5.min.js": ("blueimp-md5@2.19.0", "js/md5.min.js"),
    "bootstrap.min.js": ("bootstrap@3.1.1", "dist/js/bootstrap.min.js"),
    "bootstrap.min.css": ("bootstrap@3.1.1", "dist/css/bootstrap.min.css"),
}
FONTS = {
    f"../fonts/{name}": ("bootstrap@3.1.1", f"dist/fonts/{name}")
    for name in ("glyphicons-halflings-regular.woff", "glyphicons-halflings-regular.ttf")
}


def _download(folder: Path) -> None:
    """Fetch the npm packages into `folder`, and unpack the wanted files into its vendor/."""
    if not shutil.which("npm"):
        raise UserError("npm is not installed. Install it, and publish again.")
    wanted = FILES | FONTS
    specs = sorted({package for package, _ in wanted.values()})
    command = ["npm", "pack", "--ignore-scripts", "--fetch-retries=0", "--loglevel=error", *specs]
    try:
        subprocess.run(command, cwd=folder, capture_output=True, check=True, timeout=120)
    except subprocess.SubprocessError:
        raise UserError("npm could not fetch them. Publish again when it is online.") from None
    for name, (package, member) in wanted.items():
        with tarfile.open(folder / f"{package.replace('@', '-')}.tgz") as archive:
            content = archive.extractfile(f"package/{member}")
            assert content
            file = (folder / "vendor/lib" / name).resolve()
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content.read())


def downloaded() -> Path:
    """Return the folder in the cache that holds the files. They are fetched on first use."""
    return build_once(cache_root() / "web" / digest(FILES, FONTS), _download) / "vendor"


def localize(site: Path) -> None:
    """Copy the files into a published site, and point its page at them."""
    shutil.copytree(downloaded(), site / "vendor", dirs_exist_ok=True)
    page = site / "index.html"
    # asv's integrity hashes are those of other builds of the same versions.
    link = r'(src|href)="https://[^"]*/([^/"]+)" integrity="[^"]*" crossorigin="anonymous"'
    page.write_text(re.sub(link, r'\1="vendor/lib/\2"', page.read_text()))
