"""The `audio` source."""

import glob
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
from annotated_types import Ge, Le

from graphnn import DataError
from graphnn.batch import Floats
from graphnn.data import Context, Origin, Reader, Record
from graphnn_plugins.formats.names import has_suffix, read_map

SUFFIXES = (".wav", ".flac")
RATES = range(1000, 384_001)
BLOCK = 1 << 15
WILDCARDS = {
    "{label}": "(?P<label>[^/]+?)",
    "{speaker}": "(?P<speaker>[^/]+?)",
    "*": "[^/]*",
    "?": "[^/]",
}


@dataclass(frozen=True)
class AudioReader(Reader):
    """WAV or FLAC files, as Kaldi's filter banks.

    `label` is a pattern for the end of the path, such as "{label}_*.wav", or a transcript file.
    """

    files: str | tuple[str, ...]
    label: str = "{label}/*"
    mel_bins: Annotated[int, Ge(3), Le(512)] | None = None

    @classmethod
    def for_input(cls, name: str) -> Self | None:
        return cls(name) if has_suffix(name, *SUFFIXES) or Path(name).is_dir() else None

    def read(self, context: Context) -> Iterator[Record]:
        patterns = [self.files] if isinstance(self.files, str) else self.files
        paths = sorted({path for pattern in patterns for path in _find(pattern, context)})
        keys = [path.stem for path in paths]
        if len(set(keys)) < len(keys):
            keys = [str(path) for path in paths]
        bins = context.settings.setdefault("mel_bins", self.mel_bins or 40)
        origin = Origin(str(context.folder / patterns[0]) if patterns else "", unit="recording")
        labels = self._labels(paths, context) if context.labelled else [(None, None)] * len(paths)
        for key, path, (label, speaker) in zip(keys, paths, labels, strict=True):
            frames = _filter_banks(context.path(path), self.mel_bins or bins, context)
            yield Record(key, frames, label, speaker, origin)

    def _labels(self, paths: list[Path], context: Context) -> list[tuple[str | None, str | None]]:
        """The label and the speaker of each file."""
        labels: list[tuple[str | None, str | None]] = []
        if "{label}" in self.label:
            pattern = _pattern(self.label)
            for path in paths:
                if not (match := pattern.search(context.path(path).absolute().as_posix())):
                    raise DataError(f'{path}: it does not match the label pattern "{self.label}".')
                labels.append((match["label"], match.groupdict().get("speaker")))
            return labels
        file = context.path(self.label)
        if not file.is_file():
            raise DataError(
                f"{file}: there is no such transcript file. For labels in the path, give a pattern "
                'such as "{label}_*.wav".'
            )
        transcripts = read_map(file)
        for path in paths:
            names = (str(path), str(path.with_suffix("")), path.name, path.stem)
            if not (found := [transcripts[name] for name in names if name in transcripts]):
                raise DataError(f"{file}: no line starts with {path.stem}, the key of {path}.")
            labels.append((found[0], None))
        return labels


def _find(pattern: str, context: Context) -> list[Path]:
    """The files that a name, a folder or a glob stands for."""
    named = context.path(pattern)
    if named.is_file():
        return [Path(pattern)]
    search = str(Path(pattern).expanduser())
    search = f"{glob.escape(search)}/**/*" if named.is_dir() else search
    names = glob.glob(search, root_dir=context.folder, recursive=True)  # noqa: PTH207
    if not (paths := [Path(name) for name in names if has_suffix(name, *SUFFIXES)]):
        raise DataError(f"{named}: there are no such WAV or FLAC files.")
    return paths


def _pattern(label: str) -> re.Pattern[str]:
    parts = re.split(r"(\{label\}|\{speaker\}|\*|\?)", label)
    fields = [part for part in parts if part in WILDCARDS and part != "?"]
    if len(fields) > 6 or fields.count("{label}") > 1 or fields.count("{speaker}") > 1:
        raise DataError(
            f'The label pattern "{label}" may have one {{label}}, one {{speaker}}, and six of '
            "those and stars in all."
        )
    body = "".join(WILDCARDS.get(part) or re.escape(part) for part in parts)
    return re.compile(rf"/{body}(?:\.wav|\.flac)?$", re.IGNORECASE)


def _filter_banks(path: Path, bins: int, context: Context) -> Floats:
    import soundfile

    from graphnn_plugins.formats.filter_banks import filter_banks

    try:
        with path.open("rb") as file, soundfile.SoundFile(file.fileno(), closefd=False) as sound:
            rate = sound.samplerate
            _require_usable(path, rate, sound.extra_info, context)
            try:
                features = filter_banks(rate, bins)
            except ValueError as error:
                raise DataError(f"{path}: {bins} mel_bins are too many for {rate} Hz.") from error
            return features(_samples(sound, path))
    except soundfile.LibsndfileError as error:
        raise DataError(f"{path}: it cannot be read as audio: {error.error_string}") from error


def _samples(sound: Any, path: Path) -> Iterator[Floats]:
    """The mean of the channels, in blocks. Kaldi works at the scale of 16-bit samples."""
    while len(block := sound.read(BLOCK, "float32", always_2d=True)):
        if not np.abs(block).max() < 1e6:
            raise DataError(f"{path}: it has samples that are NaN, infinite or huge.")
        yield (block.mean(axis=1) if sound.channels > 1 else block[:, 0]) * np.float32(32768)
        if len(block) < BLOCK:
            return


def _require_usable(path: Path, rate: int, report: str, context: Context) -> None:
    if rate not in RATES:
        raise DataError(f"{path}: its sample rate is {rate} Hz, not {RATES[0]} to {RATES[-1]}.")
    if rate != (expected := context.settings.setdefault("sample_rate", rate)):
        raise DataError(
            f"{path}: its sample rate is {rate} Hz, but the first training file's is {expected}. "
            f"Resample it, for example with: sox IN.wav -r {expected} OUT.wav"
        )
    # libsndfile only notes a short file. A WAV that came through a pipe claims 2 GB or more.
    short = "should be" in report and re.search(
        r"^data : (\d+) \(should be (\d+)\)", report, re.MULTILINE
    )
    if short and int(short[2]) < int(short[1]) < 0x7FFF0000:
        raise DataError(f"{path}: it is cut short: {short[2]} of {short[1]} bytes are there.")
