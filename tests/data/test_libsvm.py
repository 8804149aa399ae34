import io
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from sklearn.datasets import dump_svmlight_file, load_svmlight_file

from tests.data.samples import load, said, write
from thinwire.data import libsvm
from thinwire.errors import InputError

EXPECTED = [[0.5, 0, -2], [0, 0, 0], [0, 1000, 0]]


@pytest.mark.parametrize(
    "text",
    [
        "+1 1:0.5 3:-2\n-1\n1 2:1e3\n",
        "1 0:.5 2:-2\n-1\n1 1:1000",
        "\ufeff# made by hand\r\n\r\n1.0\tqid:7 3:-2 1:0.5 # unsorted\r\n-1 qid:7 \r\n \r\n+1 qid:8 2:1E+3\r\n",
    ],
)
def test_forms_of_one_file(tmp_path, text):
    data = load(write(tmp_path / "data", text))
    assert data.train.X.tolist() == EXPECTED
    assert (data.target.classes, data.train.y.tolist(), data.model) == ([-1, 1], [1, 0, 1], "linear")


def test_equals_scikit_learn_across_chunks(monkeypatch):
    monkeypatch.setattr(libsvm, "_CHUNK", 500)
    X, file = sparse.random(200, 40, 0.1, format="csr", random_state=0), io.BytesIO()
    dump_svmlight_file(X, np.arange(200) % 3, file, zero_based=True)
    theirs, labels = load_svmlight_file(io.BytesIO(file.getvalue()), zero_based=True)
    ours = libsvm.read("f", file.getvalue())
    assert (theirs != ours.X).nnz == 0 and ours.y.tolist() == labels.tolist()


def test_all_files_share_one_base_and_width(tmp_path):
    data = load(write(tmp_path / "a", "1 1:5\n"), write(tmp_path / "b", "2 0:7 3:9\n"))
    assert data.train.X.tolist() == [[0, 5, 0, 0], [7, 0, 0, 9]]


def test_a_test_file_may_be_narrower_or_wider_but_not_shifted(tmp_path):
    train = write(tmp_path / "a", "1 1:1 3:1\n2 2:1\n")
    assert load(train, test=write(tmp_path / "b", "1 2:4\n")).held_out["test"].X.tolist() == [[0, 4, 0]]
    wider = load(train, test=write(tmp_path / "c", "1 3:4 5:1 9:1\n"))
    assert wider.held_out["test"].X.tolist() == [[0, 0, 4]] and "ignored 2 features" in said(wider)
    with pytest.raises(InputError, match="shifted"):
        load(train, test=write(tmp_path / "d", "1 0:1 2:1\n"))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("1 1000000000000:1", "past the limit"),
        ("1 2:nan", "NaN"),
        ("1 2:1e999", "too large"),
        ("1 2:", "'2:' does not fit"),
        ("1,2 2:1", "'1,2' does not fit"),
        ("1 -2:1", "does not fit"),
        ("2:1", "does not fit"),
        ("1 2:1 2:3", "twice"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, cause):
    with pytest.raises(InputError, match=f"data, line 3.*{cause}"):
        load(write(tmp_path / "data", f"1 1:1\n\n{line}\n-1 2:1\n"))


PIECES = [b"1", b"23", b"-", b".", b"e", b":", b" ", b" 4:5", b" 6:7", b"\n", b"\n1", b"\r", b"#", b"qid:", b"\x0c"]


@settings(max_examples=600, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(PIECES), max_size=14).map(b"".join) | st.binary(max_size=30))
def test_any_bytes_give_a_valid_matrix_or_a_clean_error(content):
    with suppress(InputError):
        part = libsvm.read("f", content)
        part.X.check_format(full_check=True)
        assert np.isfinite(part.X.data).all() and (part.y is None or len(part.y) == part.rows)


def test_numbers_are_read_as_python_reads_them():
    spellings = ["+1", "-.5", "5.", "+5.e+3", "007", "1E-2", "4e-324", "1e-999", "9007199254740993", "0." + "3" * 400]
    part = libsvm.read("f", "".join(f"{one}\t 1:{one} \n" for one in spellings).encode())
    assert part.y.tolist() == part.X.data.tolist() == list(map(float, spellings))
