"""The box as an object, on the box and from a laptop."""

import asyncio
import shutil
from datetime import date
from decimal import Decimal

import pytest

import appliance
from appliance.demo import story
from appliance.errors import Forbidden, Invalid, NotFound, TokenboothError

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("demo")]

CHARTS = ("revenue", "tokens", "latency", "hit_rate", "gpu_use", "slo")
BEFORE_TODAY = "day < current_date AND day >= $first"


def test_the_generated_books_balance_and_fill_every_view(demo):
    assert demo.verify_ledger().balanced
    assert demo.is_generated
    empty = [v.name for v in demo.views() if not demo.value(f"SELECT count(*) FROM {v.name}")]
    assert empty == []
    charged, booked = (
        demo.value(f"SELECT sum({amount}) FROM {rows} day < current_date")
        for amount, rows in (
            ("cost_nano", "usage WHERE"),
            ("-amount_nano", "ledger WHERE kind = 'usage' AND"),
        )
    )
    assert charged == booked > 0
    assert demo.value("SELECT count(DISTINCT day) FROM usage") >= story.DAYS
    assert sum(slo.total for slo in demo.slos() if slo.sli == "availability") > 10_000


def test_a_laptop_gets_the_same_answers_and_can_change_nothing(demo, laptop):
    query = f"SELECT tenant, sum(cost) FROM usage WHERE {BEFORE_TODAY} GROUP BY 1 ORDER BY 1"
    params = {"first": date(2020, 1, 1)}
    rows = laptop.sql(query, params).fetchall()
    assert rows == demo.sql(query, params).fetchall()
    assert isinstance(rows[0][1], Decimal)
    since = demo.value("SELECT current_date - 7")
    far, near = (box.usage("CodeWombat", since=since).pl().sort("seq") for box in (laptop, demo))
    assert len(far) > 1000
    assert far.equals(near)
    assert "sim-chat" in laptop.pools
    with pytest.raises(Forbidden):
        laptop.tenants.top_up("codewombat", 5)


def test_a_wrong_token_is_told_at_once(demo, admin_port):
    with pytest.raises(TokenboothError, match="token"):
        appliance.connect(f"http://127.0.0.1:{admin_port}", token="tbop-wrong", or_demo=True)


def test_a_copy_of_the_folder_is_enough_for_queries(demo, tmp_path):
    copy = shutil.copytree(demo.folder, tmp_path / "copy", ignore=shutil.ignore_patterns(".*"))
    with appliance.connect(copy) as box:
        assert box.usage(story.RUNNING_LOW).to_arrow_table().num_rows > 1000
        assert "Not known" in box._repr_html_()


def test_it_acts_inside_a_running_event_loop_and_escapes_users_text(demo):
    name = "<img src=x onerror=alert(1)>"

    async def cell():
        demo.tenants.add(name, budget=0.1)
        demo.tenants.top_up(name, "2.50", reason="<script>")
        return demo.tenants[name]

    tenant = asyncio.run(cell())
    assert (tenant.budget_nano, tenant.balance_nano) == (100_000_000, 2_500_000_000)
    page = demo.tenants._repr_html_() + demo.tenants.credits(name)._repr_html_()
    assert "&lt;img src=x" in page
    assert "2.50" in page
    assert "<img" not in page
    assert "<script" not in page


def test_pools_models_and_gpus_take_orders(demo):
    assert demo.pools.set("sim-embed", max_replicas=3).max_replicas == 3
    assert demo.models.alias("embedder", "sim-embed").aliases == ["embedder"]
    assert demo.models.unalias("embedder").aliases == []
    price = demo.models.set_price("sim-vision", tier="dedicated", output="4.20")
    assert (price.output_nano, price.state) == (4_200_000_000, "in_force")
    free = next(gpu.index for gpu in demo.gpus if gpu.pool is None)
    assert demo.gpus.cordon(free, "dusting").standing == "cordoned"
    assert "cordoned" in demo.gpus._repr_html_()
    assert demo.gpus.uncordon(free).standing != "cordoned"
    assert len(demo.gpus.df()) == story.GPUS


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda box: box.usage("codewombta"), NotFound, "Did you mean 'codewombat'"),
        (lambda box: box.usage(model="sim-chta"), NotFound, "Did you mean 'sim-chat'"),
        (lambda box: box.charts.revenue(tenant="ponder"), NotFound, "Did you mean 'ponderworks'"),
        (lambda box: box.charts.tokens(model="gpt"), NotFound, "tokenbooth model list"),
        (lambda box: box.usage(since="lately"), Invalid, "is not a time"),
        (lambda box: box.sql("SELECT nothing FROM usage"), Invalid, "nothing"),
        (lambda box: box.sql("SELECT ?", "acme"), Invalid, "as a list"),
        (lambda box: box.tenants.add("x", rmp=5), Invalid, "Did you mean 'rpm'"),
        (lambda box: box.tenants.add("x", rpm="many"), Invalid, "rpm"),
        (lambda box: box.tenants.top_up("codewombat", "5 USD"), Invalid, "not an amount"),
        (lambda box: box.charts.revenue(by="colour"), Invalid, "Choose from"),
        (lambda box: box.replay("sim-chta"), NotFound, "no requests"),
        (lambda box: box.replay("sim-chat", min_replicas=9), Invalid, "min_replicas"),
    ],
)
def test_mistakes_are_explained(demo, call, error, words):
    with pytest.raises(error, match=words):
        call(demo)


@pytest.mark.parametrize("name", CHARTS)
def test_charts_have_data_and_say_that_it_is_generated(demo, name):
    spec = getattr(demo.charts, name)().to_dict()
    assert len(*spec["datasets"].values()) >= 28
    assert "Generated" in spec["title"]["subtitle"]


def test_the_revenue_chart_adds_up_to_the_ledger_also_from_a_laptop(demo, laptop):
    chart = laptop.charts.revenue("2020-01-01", demo.value("SELECT current_date"), by="tenant")
    booked = demo.value("SELECT sum(revenue) FROM daily_revenue WHERE day < current_date")
    assert chart.data.revenue.sum() == pytest.approx(float(booked))


def test_an_empty_chart_says_so(demo):
    assert (
        "Nothing" in demo.charts.latency("2001-01-01", "2001-02-01").to_dict()["title"]["subtitle"]
    )


def test_a_replay_with_more_engines_costs_more_and_misses_less(demo):
    until = demo.value("SELECT max(day) FROM usage WHERE dayofweek(day) = 4")
    day = {"since": date.fromordinal(until.toordinal() - 1), "until": until, "plan_seconds": 300}
    one, four = (demo.replay("sim-chat", min_replicas=n, max_replicas=n, **day) for n in (1, 4))
    assert one.requests == four.requests > 500
    assert four.gpu_hours == pytest.approx(4 * one.gpu_hours, rel=0.01)
    assert one.slo_attainment < 0.9 < four.slo_attainment
