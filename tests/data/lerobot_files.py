"""Small LeRobot datasets, in which each frame's brightness and each vector's values tell the row."""

import io
import json

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

LENGTHS, FPS, CAMERA = (9, 14, 7), 10, "observation.images.top"
EPISODE = "chunk-{episode_chunk:03d}/episode_{episode_index:06d}"
FILE = "chunk-{chunk_index:03d}/file-{file_index:03d}"


def picture(row):
    return np.full((24, 32, 3), 8 * (row % 31), np.uint8)


def new(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def encode(path, rows, codec="h264", **options):
    with av.open(new(path), "w", options=options) as container:
        stream = container.add_stream(codec, FPS, {"g": "4"})
        stream.codec_context.width, stream.codec_context.height = 32, 24
        for row in [*rows, None]:
            container.mux(
                stream.encode(row if row is None else av.VideoFrame.from_ndarray(picture(row), "rgb24"))
            )


def png(row):
    Image.fromarray(picture(row)).save(stream := io.BytesIO(), "png")
    return {"bytes": stream.getvalue(), "path": "frame.png"}


def write(
    folder, version=2, lengths=LENGTHS, embedded=False, names=("action", "observation.state"), codec="h264"
):
    starts, tables = np.cumsum([0, *lengths]).tolist(), []
    for number, (start, length) in enumerate(zip(starts, lengths, strict=False)):
        rows = range(start, start + length)
        columns = {name: pa.array([[row, -row] for row in rows], pa.list_(pa.float32())) for name in names}
        columns |= {"timestamp": np.arange(length, dtype="f4") / FPS, "episode_index": [number] * length}
        tables.append(pa.table(columns | ({CAMERA: [png(row) for row in rows]} if embedded else {})))
        if version == 2:
            name = EPISODE.format(episode_chunk=number // 2, episode_index=number)
            pq.write_table(tables[-1], new(folder / f"data/{name}.parquet"))
            if not embedded:
                encode(folder / f"videos/{CAMERA}/{name}.mp4", rows, codec)
    listed = [{"episode_index": number, "length": length} for number, length in enumerate(lengths)]
    if version == 2:
        new(folder / "meta/episodes.jsonl").write_text("\n".join(map(json.dumps, listed)))
    else:
        name = FILE.format(chunk_index=0, file_index=0)
        pq.write_table(pa.concat_tables(tables), new(folder / f"data/{name}.parquet"))
        if not embedded:
            encode(folder / f"videos/{CAMERA}/{name}.mp4", range(starts[-1]), codec)
        places = {f"{x}/{y}_index": 0 for x in ("data", f"videos/{CAMERA}") for y in ("chunk", "file")}
        rows = [
            x | places | {f"videos/{CAMERA}/from_timestamp": at / FPS}
            for x, at in zip(listed, starts, strict=False)
        ]
        pq.write_table(pa.Table.from_pylist(rows), new(folder / f"meta/episodes/{name}.parquet"))
    template = EPISODE if version == 2 else FILE
    info = {
        "codebase_version": f"v{version}.0",
        "fps": FPS,
        "chunks_size": 2,
        "data_path": f"data/{template}.parquet",
    }
    info |= {"video_path": f"videos/{{video_key}}/{template}.mp4"}
    info |= {"features": {CAMERA: {"dtype": "image" if embedded else "video"}}}
    (folder / "meta/info.json").write_text(json.dumps(info))
    return folder


def rows_of(frames):
    return (frames.mean((1, 2, 3)) / 8).round().astype(int).tolist()


def video(folder, number):
    return folder / f"videos/{CAMERA}/{EPISODE.format(episode_chunk=number // 2, episode_index=number)}.mp4"


def get_table_path(directory, file_index=0, prefix="data"):
    return directory / prefix / f"{FILE.format(chunk_index=0, file_index=file_index)}.parquet"


def set_columns(path, columns):
    """Add or replace `columns` in a parquet file. A value of None removes its column."""
    table = pq.read_table(path)
    merged = {name: table[name] for name in table.column_names} | columns
    pq.write_table(pa.table({name: values for name, values in merged.items() if values is not None}), path)


def update_info(directory, features=(), **fields):
    """Merge `features` and `fields` into info.json. A field of None is removed."""
    path = directory / "meta/info.json"
    info = json.loads(path.read_text()) | fields
    info["features"].update(features)
    path.write_text(json.dumps({key: value for key, value in info.items() if value is not None}))
    return directory


def split_table(directory, row_count, prefix="data"):
    """Move the rows after the first `row_count` into a second file, and return that file's path."""
    table = pq.read_table(get_table_path(directory, 0, prefix))
    pq.write_table(table.slice(0, row_count), get_table_path(directory, 0, prefix))
    pq.write_table(table.slice(row_count), get_table_path(directory, 1, prefix))
    return get_table_path(directory, 1, prefix)


def assert_rows(dataset, expected):
    """Assert that the dataset's states and frames are those of the rows `expected`, in order."""
    assert dataset.vectors("observation.state")[:, 0].tolist() == list(expected)
    assert rows_of(dataset.frames(np.arange(dataset.rows))) == list(expected)
