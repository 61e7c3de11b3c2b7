"""The page of `VIZ`."""

from minitensor import Context, Tensor


def test_nothing_is_kept_of_plans_before_the_last_32(tmp_path):
    with Context(VIZ=(path := tmp_path / "page.html")):
        for size in range(7001, 7034):
            Tensor.empty(size, device="NULL").exp().realize()
    text = path.read_text()
    assert "exp_7002" in text and "exp_7001" not in text and "[7001]" not in text
