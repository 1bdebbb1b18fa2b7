import random
from dataclasses import replace

import pytest

from mlgo.gemm.problem import Problem
from mlgo.report.page import write_report
from mlgo.shapes.suites import RANDOM
from mlgo.store.records import Cell, Failure, Fault, Rule, Skip, Usage
from mlgo.store.store import Store
from mlgo.store.verdicts import Verdict
from mlgo.store.workload import Workload
from mlgo.trees.entry import Guard
from mlgo.trees.tree import Branch, Leaf
from tests.report.made import DEFAULT, FAILED, FAST, GPU, THIRD, A, B, C, entry, fill, raced, report

HOSTILE = (
    "</td></script><script>document.title='lost'</script>",
    '"><img src=x onerror="document.title=\'lost\'">',
    r"$x$ $\broken{$ {{ 7 * 7 }} &amp; if m: 3",
)
D = Problem(20, 20, 20)
TIMES = {
    A: {DEFAULT: 1000, FAST: 100, THIRD: 101},
    B: {DEFAULT: 99, FAST: 11, THIRD: FAILED},
    C: {DEFAULT: 2000, FAST: 1500, THIRD: 800},
    D: {FAST: 5},
}
USAGE = {
    A: Usage(2, ("conv10", "hidden twin")),
    B: Usage(1, ("conv9",)),
    C: Usage(1, ("attention",)),
    D: Usage(1, ("fc",)),
}


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    tree = Branch("m", "<=", 500, Branch("n", "<=", 40, Leaf((FAST,)), Leaf((DEFAULT,))), Leaf((THIRD,)))
    report(folder, TIMES, [entry(TIMES, tree=tree, pins={A: FAST})], usage=USAGE)
    return folder / "report.html"


def texts(browser, selector):
    return browser.ask(f"[...document.querySelectorAll({selector!r})].map(e => e.innerText.trim())")


def rows(browser, selector):
    return [[cell.strip() for cell in row.split("\t")] for row in texts(browser, selector)]


def test_the_page_needs_nothing_but_itself(browser, page):
    browser.open(page)
    requests = [event["request"]["url"] for event in browser.seen("Network.requestWillBeSent")]
    assert [url for url in requests if not url.startswith("data:")] == [page.as_uri()]
    assert browser.seen("Log.entryAdded") == browser.seen("Runtime.exceptionThrown") == []
    assert browser.ask("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 3


def test_the_page_shows_the_evidence(browser, page):
    browser.open(page)
    assert texts(browser, "main > :first-child .bars .time") == ["4.10 ms", "1.01 ms"]
    assert texts(browser, ".bars .factor")[0] == "the file gains 4.05x"
    first, *_, last = rows(browser, ".sortable tbody tr")
    assert first == [
        "attention",
        "2.50x",
        "2.50x to 2.50x",
        "2,000",
        "800",
        "1",
        "79.1 %",
        "1000",
        "8",
        "16",
        "1",
        THIRD,
    ]
    assert last[:4] == ["fc", "–", "–", "failed"]
    assert [item.split("\n") for item in texts(browser, ".legend li")] == [[FAST, "3"], [THIRD, "1"]]
    assert rows(browser, "#trees > .frame tbody tr") == [
        ["if m <= 500"],
        ["if n <= 40", FAST, "2"],
        ["else", DEFAULT, "1"],
        ["else", THIRD, "1"],
    ]
    assert ["1000,8,16,1", "53.3 %", FAST, THIRD] in rows(browser, "#unseen tbody tr")
    assert "These choices are not what you get" in texts(browser, "#unseen")[0]
    assert all(word in texts(browser, "#layers")[0] for word in ("Share is", "A choice is a config"))
    assert texts(browser, ".failures div") == [
        f"{THIRD} failed to build on 1 shape: m 100, n 32, k 256, b 1.",
        "It has no guard, so it may be chosen for a shape that was not measured.",
        "On 100,32,256,1: error: out of <registers>",
    ]
    assert texts(browser, "#device dd")[:2] == ["Made-up GPU", "driver 7"]


def test_clicks_sort_by_value_and_keep_blanks_last(browser, page):
    browser.open(page)

    def order_after(title):
        browser.click(f"[...document.querySelectorAll('th button')].find(b => b.innerText == {title!r})")
        return [text.split()[0] for text in texts(browser, ".sortable .name")]

    assert order_after("Gain") == ["conv10", "conv9", "attention", "fc"]  # 10.00x, 9.00x, 2.50x, none
    assert order_after("Gain") == ["attention", "conv9", "conv10", "fc"]
    assert order_after("M") == ["attention", "conv9", "fc", "conv10"]
    assert order_after("Layer") == ["attention", "conv9", "conv10", "fc"]
    assert texts(browser, "th[aria-sort=ascending]") == texts(browser, "th[aria-sort]") == ["Layer"]
    assert "hidden twin" not in texts(browser, ".sortable")[0]
    browser.click("document.querySelector('.name summary')")
    assert "hidden twin" in texts(browser, ".sortable")[0]


def test_sorting_returns_to_the_top_and_a_random_shape_is_named_by_its_sizes(browser, tmp_path):
    times = {Problem(m, 8, 8): {DEFAULT: 2 * m, FAST: m} for m in range(1, 100)}
    report(tmp_path, times, usage=dict.fromkeys(times, RANDOM) | {Problem(99, 8, 8): Usage(1, ("fc",))})
    browser.open(tmp_path / "report.html")
    assert texts(browser, "#layers td:first-child")[:2] == ["fc", "98,8,8,1"]
    frame = "document.querySelector('#layers .frame')"
    assert browser.ask(f"{frame}.scrollTop = 500; {frame}.scrollTop") == 500
    browser.ask("document.querySelector('#layers th').click()")
    assert browser.ask(f"{frame}.scrollTop") == 0


@pytest.mark.parametrize(
    ("typed", "names"),
    [
        ("CONV", ["conv10", "conv9"]),
        ("twin", ["conv10"]),
        ("conv 32,256", ["conv9"]),
        ("native[8", ["attention"]),
        ("79.1", []),
    ],
)
def test_the_filter_goes_by_names_shapes_and_choices(browser, page, typed, names):
    browser.open(page)
    browser.click("document.querySelector('#filter')")
    browser.call("Input.insertText", text=typed)
    shown = (
        "[...document.querySelectorAll('#layers .name')].filter(e => e.offsetParent).map(e => e.innerText)"
    )
    assert [text.split()[0] for text in browser.ask(shown)] == names
    assert texts(browser, ".filter output") == [f"{len(names)} of 4 rows"]


def test_a_button_copies_its_code(browser, page):
    browser.open(page)
    browser.click("document.querySelector('pre.python + button')")
    browser.ask("document.body.appendChild(document.createElement('textarea')).focus()")
    browser.call("Input.dispatchKeyEvent", type="keyDown", commands=["paste"])
    assert browser.ask("document.activeElement.value").strip() == texts(browser, "pre.python")[0]


def test_each_network_and_type_has_a_line_and_a_link_on_a_phones_first_screen(browser, tmp_path):
    speeds = {"resnet50": 50, "bert-base": 100, "mobilenet-v2": 125}
    networks = [
        Workload(name, {Problem(time_us, 8, 8, dtype=dtype): Usage()})
        for dtype in ("f32", "f16")
        for name, time_us in speeds.items()
    ]
    times = {problem: {DEFAULT: 100, FAST: problem.m} for x in networks for problem in x.problems}
    number = fill(tmp_path / "timings.db", times)
    models = {dtype: entry(times, dtype=dtype, networks=networks) for dtype in ("f32", "f16")}
    with Store(tmp_path / "timings.db", write=True) as store:
        for x in networks:
            race = raced(times, models[x.dtype], usage=x.problems)
            store.add_verdict(number, Verdict(network=x.name, dtype=x.dtype, race=race))
        write_report(tmp_path / "report.html", store, number, list(models.values()))
    browser.open(tmp_path / "report.html", width=360)
    assert [text.split(",")[0] for text in texts(browser, ".overview span")] == 2 * [
        "faster",
        "no clear gain",
        "slower",
    ]
    assert browser.ask("document.querySelector('.overview').getBoundingClientRect().bottom") < 560
    browser.click("document.querySelectorAll('.overview a')[4]")
    assert texts(browser, ":target .headline")[0].startswith("For bert-base in f16")
    browser.click("document.querySelector(':target li a')")
    assert texts(browser, ":target") == ["bert-base, f16"]


def test_failures_have_their_range_and_guard_and_are_apart_from_what_valid_declined(browser, tmp_path):
    times = {problem: {DEFAULT: 100, FAST: 50} for problem in (A, B, C, D)}
    crash, declined = Failure(Fault.CRASH, "SIGSEGV"), Failure(Fault.INVALID, "", Skip.RULED_OUT)
    with Store(tmp_path / "timings.db", write=True) as store:
        cells = [Cell(B, THIRD, crash), Cell(C, THIRD, crash), Cell(D, THIRD, declined)]
        store.add(store.register(GPU), cells)
    rules = Rule(DEFAULT), Rule(FAST), Rule(THIRD, "n % 8 == 0 or k != 20")
    model = entry(times, candidates=(FAST, DEFAULT, THIRD), rules=rules, guards={THIRD: Guard("m <= 20")})
    report(tmp_path, times, [model])
    browser.open(tmp_path / "report.html")
    assert texts(browser, ".verdict .notice") == [f"{THIRD} crashed on 2 shapes, and is not chosen there."]
    assert texts(browser, ".failures div")[:2] == [
        f"{THIRD} crashed on 2 shapes: m 100–1000, n 8–32, k 16–256, b 1.",
        "It may be chosen only where (n is a multiple of 8 or k is not 20) and m is at most 20.",
    ]
    assert texts(browser, "#health dd")[-1].startswith("f32: 2 of 10 cells")
    browser.click("document.querySelector('#health summary')")
    assert texts(browser, ".declined div")[0] == f"{THIRD} was declined on 1 shape: m 20, n 20, k 20, b 1."


def test_a_layers_name_stays_in_view_on_a_phone(browser, page):
    browser.open(page, width=360)
    browser.ask("document.querySelector('#layers .frame').scrollLeft = 10000")
    name, choice = (
        browser.ask(f"document.querySelector('#layers td:{which}-child').getBoundingClientRect().toJSON()")
        for which in ("first", "last")
    )
    assert 0 <= name["left"] < name["right"] < choice["right"] <= 360


def test_names_and_labels_stay_text_and_fit_a_phone(browser, tmp_path):
    setup = replace(GPU, device=HOSTILE[0] + "x" * 200, driver=HOSTILE[1], ip=HOSTILE[1])
    problems = dict(zip((A, B, C), HOSTILE, strict=True))
    times = {p: {label: 1 if label == own else 9 for label in HOSTILE} for p, own in problems.items()}
    usage = {problem: Usage(1, (name, "half a pair \ud83d" * 50)) for problem, name in problems.items()}
    model = entry(times, HOSTILE[2], setup=setup, pins=problems)
    report(tmp_path, times, [model], usage=usage, setup=setup, default=HOSTILE[0], heuristics=HOSTILE[0])
    browser.open(tmp_path / "report.html", width=360)
    assert browser.ask("document.title") == f"mlgo report: {setup.device}"
    assert browser.ask("[document.scripts.length, document.images.length]") == [1, 3]
    assert sorted(texts(browser, ".name summary")) == sorted(f"{name} +1" for name in HOSTILE)
    assert sorted(texts(browser, ".legend code")) == sorted(HOSTILE)
    assert texts(browser, ".tree code") == [HOSTILE[2]]
    assert browser.ask("document.documentElement.scrollWidth") <= 360


def test_a_leaf_shows_its_guarded_kernels_and_what_stands_in(browser, tmp_path):
    ranked = {"tree": Leaf((THIRD, FAST, DEFAULT)), "guards": {THIRD: Guard("n % 16 == 0")}, "forest": None}
    report(tmp_path, TIMES, [entry(TIMES, **ranked)])
    browser.open(tmp_path / "report.html")
    assert texts(browser, ".tree td")[1] == f"{THIRD} if n % 16 == 0, else\n{FAST}"


def test_thousands_of_problems_make_a_small_page_and_all_count(tmp_path):
    rng = random.Random(0)
    problems = [Problem(m, rng.randint(1, 4096), rng.randint(1, 4096)) for m in range(1, 4001)]
    times = {p: {DEFAULT: 100, FAST: 50, f"rival {rng.randrange(300)}": 25} for p in problems}
    usage = {problem: Usage(1, (f"block{problem.m}/conv",)) for problem in problems}
    model = entry(times, pins=dict.fromkeys(problems, FAST))
    assert "400 ms with the default config, 200 ms with" in report(tmp_path, times, [model], usage=usage)[1]
    page = (tmp_path / "report.html").read_text()
    assert "500 costliest of 4,000 shapes" in page
    assert len(page) < 1_000_000


def test_the_same_store_gives_the_same_page(tmp_path):
    pages = []
    for _ in range(2):
        report(tmp_path, TIMES, usage=USAGE)
        pages.append((tmp_path / "report.html").read_bytes())
    assert pages[0] == pages[1]
