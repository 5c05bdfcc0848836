import base64
import re

import pytest

from bertlab.reports.charts import draw_panels
from bertlab.reports.comparison import Comparison
from tests.reports.fake_runs import write_run


@pytest.mark.parametrize(
    ("rates", "ticks"),
    [
        ([2e-5, 3e-5, 5e-5], ["2e-05", "3e-05", "5e-05"]),
        ([2.085e-5, 1.008e-4, 3.628e-4, 3.979e-4, 4.872e-4], ["3e-05", "0.0001", "0.0003"]),
    ],
)
def test_swept_values_are_the_ticks_unless_their_labels_would_overlap(tmp_path, rates, ticks):
    for number, lr in enumerate(rates):
        write_run(tmp_path / str(number), wrong=range(number), lr=lr)
    (ranking,) = Comparison.of([tmp_path]).rankings

    (chart,) = draw_panels(ranking)[-1].charts
    texts = re.findall(r">([^<]*)</text>", base64.b64decode(chart.url.partition(",")[2]).decode())
    assert texts[: texts.index("lr")] == ticks
