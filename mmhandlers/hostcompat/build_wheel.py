"""Write the shim's wheel, the same bytes every time: python build_wheel.py [OUT_DIR]"""

import base64
import hashlib
import sys
import zipfile
from pathlib import Path

NAME, VERSION = "mmhandlers_hostcompat", "1.0+local"
INFO = f"{NAME}-{VERSION}.dist-info"
HERE = Path(__file__).parent


def build(out_dir: Path) -> Path:
    files = {
        f"{NAME}.py": (HERE / f"{NAME}.py").read_text(encoding="utf-8"),
        f"{NAME}.pth": f"import {NAME}\n",
        f"{INFO}/METADATA": f"Metadata-Version: 2.1\nName: {NAME}\nVersion: {VERSION}\n",
        f"{INFO}/WHEEL": "Wheel-Version: 1.0\nGenerator: build_wheel\n"
        "Root-Is-Purelib: true\nTag: py3-none-any\n",
    }
    record = "".join(_record_line(path, text.encode()) for path, text in files.items())
    files[f"{INFO}/RECORD"] = f"{record}{INFO}/RECORD,,\n"
    target = out_dir / f"{NAME}-{VERSION}-py3-none-any.whl"
    with zipfile.ZipFile(target, "w") as wheel:
        for path, text in files.items():
            entry = zipfile.ZipInfo(path, (2020, 1, 1, 0, 0, 0))
            entry.create_system = 3  # Unix, wherever it is built
            entry.external_attr = 0o100644 << 16
            wheel.writestr(entry, text)
    return target


def _record_line(path: str, content: bytes) -> str:
    digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=")
    return f"{path},sha256={digest.decode()},{len(content)}\n"


if __name__ == "__main__":
    print(build(Path(sys.argv[1]) if len(sys.argv) > 1 else HERE))
