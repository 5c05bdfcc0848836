"""CRC-32 of stored files. It finds accidents, such as a flipped bit, about as fast as a disk reads."""

import zipfile
import zlib
from pathlib import Path

_BLOCK = 1 << 16


def checksum_of(file: Path) -> int:
    checksum = 0
    with file.open("rb") as content:
        while block := content.read(_BLOCK):
            checksum = zlib.crc32(block, checksum)
    return checksum


def damage_in_checkpoint(file: Path) -> str | None:
    """PyTorch stores a checksum with each record of its zip archive, and never compares them itself."""
    try:
        with zipfile.ZipFile(file) as archive:
            records = archive.infolist()
            if not any(record.CRC for record in records):  # `set_crc32_options` can switch them off.
                return None
            for record in records:
                with archive.open(record) as content:
                    while content.read(_BLOCK):
                        pass
    except Exception as error:  # Damaged headers give errors of many types.
        return str(error) or type(error).__name__
    return None
