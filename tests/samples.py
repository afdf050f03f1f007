"""Small data files for the tests."""

import numpy as np

LIBSVM = "1 1:0.5 3:2\n0 2:-1\n0\n1 1:1 2:1\n"
TEXT = "the quick brown fox jumps over the lazy dög.\n" * 60


def write_mnist(folder, count=120):
    """Writes the four IDX files of a task that is easy to learn; returns its rows and labels."""
    folder.mkdir(exist_ok=True)
    labels = (np.arange(count) % 10).astype(np.uint8)
    shapes = np.random.default_rng(0).integers(256, size=(10, 784), dtype=np.uint8)
    pixels = np.where(shapes > 220, shapes, 0)[labels]  # mostly blank, as real digits are
    for split in ("train", "t10k"):
        header = np.array([0x803, count, 28, 28], ">u4").tobytes()
        (folder / f"{split}-images-idx3-ubyte").write_bytes(header + pixels.tobytes())
        header = np.array([0x801, count], ">u4").tobytes()
        (folder / f"{split}-labels-idx1-ubyte").write_bytes(header + labels.tobytes())
    return pixels, labels


def write_a9a(folder):
    """Writes files with a9a's names and format, in which only the first features matter."""
    rng = np.random.default_rng(0)
    for name in ("a9a", "a9a.t"):
        rows = rng.uniform(size=(300, 20)) < 0.3
        labels = np.where(rows[:, :4] @ [3, 3, -3, -3] + rng.logistic(size=300) > 0, "+1", "-1")
        entries = (" ".join(f"{j + 1}:1" for j in np.flatnonzero(row)) for row in rows)
        (folder / name).write_text(
            "".join(f"{y} {x}\n" for y, x in zip(labels, entries, strict=True))
        )
