"""Embeddings as clients send them. The torch.save files are written without PyTorch."""

import base64
import io
import pickle
import zipfile

import numpy as np


def npy_payload(array):
    np.save(file := io.BytesIO(), array)
    return base64.b64encode(file.getvalue()).decode()


def torch_pickle(shape, strides=None, offset=0, storage="FloatStorage"):
    def numbers(values):
        return b"(" + b"".join(pickle.dumps(value, 2)[2:-1] for value in values) + b"t"

    def text(value):
        return b"X" + len(value).to_bytes(4, "little") + value.encode()

    reference = (
        b"("
        + text("storage")
        + f"ctorch\n{storage}\n".encode()
        + text("0")
        + text("cpu")
        + b"K\x01tQ"
    )
    layout = numbers([offset])[1:-1] + numbers(shape) + numbers(strides or (shape[1], 1))
    hooks = b"\x89ccollections\nOrderedDict\n)R"
    return b"\x80\x02ctorch._utils\n_rebuild_tensor_v2\n(" + reference + layout + hooks + b"tR."


def torch_file(pickled, data, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", compression) as archive:
        for name, content in {"data.pkl": pickled, "byteorder": b"little", "data/0": data}.items():
            archive.writestr(zipfile.ZipInfo(f"archive/{name}"), content, compression)
    return file.getvalue()


def torch_payload(array):
    return base64.b64encode(torch_file(torch_pickle(array.shape), array.tobytes())).decode()
