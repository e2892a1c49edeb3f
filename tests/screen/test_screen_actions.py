"""Each action asks first, and then makes exactly the call that it named."""

import pytest

from appliance.errors import Conflict, Unavailable
from tests.support.screen_driver import on_a_loop, opened
from tests.support.screen_sample import BIG, NANO, REQUEST, SMALL, SampleBox

# The keys that open its form, what is typed into it, and the call: path, body and query.
ACTIONS = {
    "silence": ("s", ["2h", "known"], "/silences",
                {"alert": "7", "seconds": 7200, "subject": None, "reason": "known"}, {}),
    "silence in SLO": ("4 shift+tab down s", [], "/silences",
                       {"alert": "6", "seconds": 3600, "subject": None, "reason": None}, {}),
    "scale": ("2 s", ["3", "6"], "/pool", {"min_replicas": 3, "max_replicas": 6}, {"name": BIG}),
    "restart": ("2 r", [], "/pool/restart", {}, {"name": BIG}),
    "drain an engine": ("2 tab down d", [], "/gpus/GPU-0/drain", {"reason": None}, {}),
    "advance": ("2 down a", [], "/rollout/advance", {"model": SMALL, "from_step": 2}, {}),
    "abort": ("2 down x", ["slow"], "/rollout/abort", {"model": SMALL, "reason": "slow"}, {}),
    "suspend": ("3 down s", ["yes"], "/tenants/birch-labs/suspend", {"cut_streams": True}, {}),
    "resume": ("3 end u", [], "/tenants/iris/resume", {"reopen": False}, {}),
    "rotate": ("3 r", [], "/isolation/rotations", {"tenant": "acme", "key": None}, {}),
    "revoke": ("3 down shift+tab down x", [], "/keys/birc-1/revoke", None, {}),
    "cancel": ("3 tab tab down x", [], f"/requests/{REQUEST.format(1)}/cancel", None, {}),
    "cordon": ("5 down c", ["fan"], "/gpus/GPU-4/cordon", {"reason": "fan"}, {}),
    "drain": ("5 up d", [], "/gpus/GPU-2/drain", {"reason": None}, {}),
    "uncordon": ("5 u", [], "/gpus/GPU-3/uncordon", None, {}),
}  # fmt: skip
CONFIRM = "Enter: confirm"


async def confirm(screen):
    await screen.press("enter")
    await screen.until(lambda: CONFIRM not in screen.text)


@pytest.mark.parametrize("name", ACTIONS)
@on_a_loop
async def test_an_action_is_sent_only_once_it_is_confirmed(sample, name):
    keys, answers, *call = ACTIONS[name]
    async with opened(sample, *keys.split()) as screen:
        for number, answer in enumerate(answers):
            await screen.press(*["tab"] * bool(number))
            await screen.type(answer)
        assert CONFIRM in screen.text
        assert sample.changes == []
        await confirm(screen)
    assert [list(change[1:]) for change in sample.changes] == [call]


@on_a_loop
async def test_escape_sends_nothing_and_no_key_reaches_through_a_form(sample):
    async with opened(sample, "3", "r", "s", "1", "q", "escape") as screen:
        assert CONFIRM not in screen.text
        assert "Account · acme" in screen.text
    assert sample.changes == []


@on_a_loop
async def test_a_top_up_is_read_back_and_a_retry_cannot_credit_twice(sample):
    async with opened(sample, "3", "t") as screen:
        await screen.type("1,5")
        await screen.press("enter")
        await screen.until("is not an amount")
        await screen.type("12.5")
        await screen.press("enter")
        await screen.until("Add 12.50 USD of paid credit to acme?")
        assert sample.changes == []
        sample.failure, sample.failing = Unavailable("No answer came."), "/tenants"
        await screen.press("enter")
        await screen.until("No answer came.")
        sample.failure = None
        await confirm(screen)
        await screen.until("acme is credited with 12.50 USD.")
    first, again = sample.changes
    assert first == again
    assert (first[1], first[2]["amount_nano"]) == ("/tenants/acme/top-ups", 12.5 * NANO)
    assert first[2]["reference"]


@on_a_loop
async def test_bad_input_and_a_refusal_leave_the_form_open_with_the_cause(sample):
    sample.failure, sample.failing = Conflict("Only [red]8[/] GPUs exist."), "/pool"
    async with opened(sample, "2", "s") as screen:
        await screen.type("-1")
        await screen.press("enter")
        await screen.until("'-1' is not a number of engines")
        assert sample.changes == []
        await screen.type("9")
        await screen.press("enter")
        await screen.until("Only [red]8[/] GPUs exist.")


@on_a_loop
async def test_a_form_keeps_its_subject_when_its_row_goes(sample):
    async with opened(sample, "3", "s") as screen:
        del sample.tenants[0]
        await screen.refresh()
        await confirm(screen)
    assert sample.changes[0][1] == "/tenants/acme/suspend"


@on_a_loop
async def test_one_tenants_keys_are_never_offered_under_anothers_name(sample):
    async with opened(sample, "3") as screen:
        asked = sample._screens_tenants
        sample._screens_tenants = lambda tenant: asked("acme")
        await screen.pilot.press("down", "shift+tab", "x")
        await screen.until("Keys · birch-labs")
        assert "acme-0" not in screen.text
        assert CONFIRM not in screen.text


@pytest.mark.parametrize(("role", "offered"), [("read-only", []), ("billing", ["Top up acme"])])
@on_a_loop
async def test_an_operator_is_offered_only_what_the_role_allows(role, offered):
    verbs = {name.split()[0] for name in ACTIONS} | ({"top up"} if role == "read-only" else set())
    forms = []
    async with opened(SampleBox(role)) as screen:
        for place in ["1", "2 down", "3", "tab tab", "tab", "4 shift+tab", "5"]:
            await screen.press(*place.split())
            palette = [each.title for each in screen.app.get_system_commands(screen.app.screen)]
            key_bar = screen.text.splitlines()[-1]
            assert [verb for verb in verbs if verb in f"{key_bar} {palette}".lower()] == []
            for key in "acdrstux" if role == "read-only" or place == "3" else "":
                screen.app.simulate_key(key)
                await screen.settle()
                if CONFIRM in screen.text:
                    forms.append(screen.app.screen.query_one(".dialog").border_title)
                    await screen.press("escape")
        await screen.press("?")
        await screen.until("Everywhere")
        assert "ordon" not in screen.text
    assert forms == offered


@pytest.mark.parametrize(
    ("keys", "what"),
    [
        ("w", 7),
        ("down e", 6),
        ("2 down e", SMALL),
        ("3 tab tab e", REQUEST.format(0)),
        ("4 e", BIG),
        ("E 4 2 enter", "42"),
    ],
)
@on_a_loop
async def test_explain_is_asked_about_what_is_under_the_cursor(keys, what):
    sample = SampleBox("read-only")
    async with opened(sample, *keys.split()) as screen:
        await screen.until("1. GPU 3 failed.")
    assert [query for path, query in sample.asked if path == "/explain"] == [{"what": what}]


@on_a_loop
async def test_a_log_opens_at_its_end_and_scrolls(sample):
    async with opened(sample, "2", "l") as screen:
        await screen.until("line 98 of engine 19")
        await screen.press("home")
        assert "line 0 of engine 19" in screen.text


@on_a_loop
async def test_history_goes_through_its_ranges(sample):
    async with opened(sample, "4", "h", "h") as screen:
        assert "last 28 days" in screen.text
    asked = [(q["minutes"], q["step"]) for path, q in sample.asked if path == "/slo/history"]
    assert asked == [(60, 1), (1440, 15), (40_320, 360)]


@on_a_loop
async def test_the_palette_finds_an_action_and_still_asks(sample):
    async with opened(sample, "5", ":", *"uncor") as screen:
        await screen.until("Uncordon the GPU")
        await screen.press("enter")
        await screen.until("Uncordon GPU 3")
    assert sample.changes == []


@on_a_loop
async def test_incidents_are_offered_only_when_they_are_given(sample):
    started = []
    incidents = [(name, lambda name=name: started.append(name)) for name in ("A burst", "A fault")]
    async with opened(sample, "i") as screen:
        assert "incident" not in screen.text
    async with opened(sample, incidents=incidents) as screen:
        assert "i incident" in screen.text
        await screen.press("i", "down", "enter")
        await screen.until("Started: A fault")
    assert started == ["A fault"]
