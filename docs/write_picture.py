"""Makes the README's picture: python -m docs.write_picture

It needs PyTorch, Pillow, and Chromium on the PATH.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image

ROOT = Path(__file__).parents[1]
#: The page is cut off under its heat map.
WIDTH, HEIGHT = 900, 590


def chromium(page: Path, *flags: str) -> subprocess.CompletedProcess[str]:
    """Open a page in a headless Chromium that has no profile and calls nobody."""
    quiet = ("gpu", "quic", "background-networking", "component-update", "sync")
    command = ["chromium", "--headless", "--no-first-run", *(f"--disable-{each}" for each in quiet)]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        # It does not start as root otherwise.
        command.append("--no-sandbox")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        command += [f"--user-data-dir={profile}", *flags, page.as_uri()]
        return subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        page, shot = Path(folder, "report.html"), Path(folder, "report.png")
        check = ["stepper", "check", "examples/train.py", "--html", str(page)]
        subprocess.run([sys.executable, "-m", *check], cwd=ROOT)
        chromium(page, "--hide-scrollbars", f"--window-size={WIDTH},1200", f"--screenshot={shot}")
        picture = Image.open(shot).convert("RGB").crop((0, 0, WIDTH, HEIGHT))
        picture.save(ROOT / "docs" / "report.png", optimize=True)


if __name__ == "__main__":
    main()
