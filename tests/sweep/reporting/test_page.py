import html
import json
import re
import shutil
import subprocess
from xml.etree import ElementTree

import pytest
from synthetic_sweeps import SUBJECTS, write_discs, write_synthetic_sweep

import normsweep
from normsweep.commands import demo
from normsweep.reporting import page as report_page

FIGURES = [name for name in report_page.FIGURES if name != "test-stores"]  # these sweeps have none
MARKUP, MATH = "<script>x</script>", r"$\nope$ & 心"
# The page runs no script, so a frame around it takes the measurements.
DRAWN_FIGURES = [name for name in FIGURES if name != "test-stores"]  # the sweep has none
FRAME = """<meta charset="utf-8"><pre id="actual"></pre><script>
function measurePage(frame) {
  const page = frame.contentDocument, all = query => [...page.querySelectorAll(query)];
  const listVisible = () => all("figure").filter(f => f.offsetHeight).map(f => f.id.slice(7));
  const actual = {
    first: page.querySelector("h1").textContent, text: page.body.innerText, standard: listVisible(),
    scripts: all("script").length, unloaded: all("img").filter(i => !i.naturalWidth).length,
    sources: all("[src], link").map(e => (e.src || e.href).slice(0, 5)),
  };
  const tableBox = page.querySelector("table").parentElement;
  const getRightEdge = element => element.getBoundingClientRect().right;
  for (const width of [360, 1000]) {
    frame.width = width;
    actual[width] = {
      page: page.documentElement.scrollWidth - frame.clientWidth,
      table: tableBox.scrollWidth - tableBox.clientWidth,
      notes: all(".row-note div").map(note => getRightEdge(note) - getRightEdge(tableBox)),
    };
  }
  page.querySelector("#colour-blind").click();
  document.querySelector("#actual").textContent = JSON.stringify({...actual, safe: listVisible()});
}
</script><iframe onload="measurePage(this)" srcdoc="PAGE"></iframe>"""


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = write_synthetic_sweep(
        tmp_path_factory.mktemp("report") / "<b>lv",
        subjects=[MARKUP, MATH, "long" * 40, *SUBJECTS],
        faulty=[MARKUP],
        norms=["none", "bn", "in"],
        lrs=[0.1, 1],
        search="adaptive",
        classes=3,
        record={"scores": {"false_positive_cases": 20}},
        pictures=True,
    )
    assert normsweep.report(directory) == [directory / "report.html"]
    return directory


def read_summary(directory):
    return json.loads((directory / "report.json").read_text(), parse_constant=pytest.fail)


def test_the_findings_are_in_report_json(directory):
    actual = read_summary(directory)
    assert actual["suspect_subjects"] == [MARKUP] and actual["left_out"] == {}
    assert [row["dsc"] for row in actual["ranking"]] == normsweep.rank(directory)["dsc"].tolist()
    assert actual["gain_slopes"]["IN"]["ci_low"] < actual["gain_slopes"]["IN"]["ci_high"]


def test_each_figure_is_a_pdf_without_type_3_fonts_and_an_svg_with_its_text(directory):
    for name in DRAWN_FIGURES:
        pdf = (directory / "figures" / f"{name}.pdf").read_bytes()
        assert pdf.startswith(b"%PDF") and b"/Type3" not in pdf
    texts = set(ElementTree.parse(directory / "figures" / "subjects.svg").getroot().itertext())
    assert {MARKUP, MATH, "IN, batch 1"} <= texts


def test_the_page_works_offline_in_chromium_at_phone_and_desktop_width(directory, tmp_path):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium")
    page = (directory / "report.html").read_text("utf-8")
    (tmp_path / "frame.html").write_text(FRAME.replace("PAGE", html.escape(page)), "utf-8")
    options = ["--headless", "--no-sandbox", "--disable-gpu", f"--user-data-dir={tmp_path}/user"]
    offline = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    command = [chromium, *options, *offline, "--dump-dom", (tmp_path / "frame.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", check=True, timeout=300)
    actual = json.loads(html.unescape(re.search('"actual">(.*?)</pre>', dom.stdout)[1]))

    assert actual["first"] == read_summary(directory)["answer"]
    assert (actual["scripts"], actual["unloaded"], set(actual["sources"])) == (0, 0, {"data:"})
    for overflow in (actual["360"], actual["1000"]):  # in pixels
        assert overflow["page"] <= 0 and len(overflow["notes"]) == 8 and max(overflow["notes"]) <= 0
    assert actual["1000"]["table"] == 0
    assert actual["standard"] == [name for name in DRAWN_FIGURES if "colour-blind" not in name]
    assert actual["safe"] == [
        name for name in DRAWN_FIGURES if name not in ("overlays", "suspects")
    ]
    for text in (
        MARKUP,
        MATH,
        "<b>lv",
        read_summary(directory)["store_hash"],
        "a synthetic processor",
    ):
        assert text in actual["text"]
    assert str(directory.parent) not in page


def truncate_files(directory, kind):
    for path in (directory / kind).iterdir():
        path.write_bytes(path.read_bytes()[:100])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("modify", "reason"),
    [
        (lambda directory: (directory / "store.h5").unlink(), "store.h5 is missing"),
        (lambda directory: (directory / "store.h5").write_text("no"), "store.h5 is unreadable"),
        (lambda directory: write_discs(directory / "store.h5"), "store.h5 has content hash"),
        (lambda directory: shutil.rmtree(directory / "predictions"), "No row has predictions"),
        (lambda directory: truncate_files(directory, "predictions"), "is corrupt"),
        (lambda directory: shutil.rmtree(directory / "details"), "is missing"),
    ],
)
def test_overlays_are_omitted_with_the_reason(directory, tmp_path, modify, reason):
    copy = shutil.copytree(directory, tmp_path / "copy")
    modify(copy)
    (page,) = normsweep.report(copy)
    assert reason in read_summary(copy)["left_out"]["overlays"] and reason in page.read_text(
        "utf-8"
    )
    assert not list(copy.glob("figures/overlays*"))


def test_unfinished_sweeps_get_a_report_each_and_a_comparison_table(tmp_path):
    empty = write_synthetic_sweep(tmp_path / "empty", outcome=lambda *_: None)
    started = write_synthetic_sweep(
        tmp_path / "started",
        outcome=lambda c, trial, m: {1: 0.8, 2: "failed"}.get(trial.fold),
        norms=["in"],
    )
    for page in normsweep.report(empty, started):
        text = page.read_text("utf-8")
        assert (
            "no answer yet" in text and "Unfinished" in text and "Comparison with the other" in text
        )
    assert read_summary(empty)["figures"] == [] and read_summary(started)["figures"] == [
        "learning-rates"
    ]
    assert read_summary(started)["missing_trials"] == 24


def test_the_demo_ends_with_its_report(tmp_path, monkeypatch):
    def run_sweep(sweep_file, out, gpus, quiet):
        return write_synthetic_sweep(
            out, outcome=lambda *_: "diverged", norms=["in"], batch_sizes=[1]
        )

    monkeypatch.setattr(demo, "run", run_sweep)
    notes = normsweep.demo(tmp_path).attrs["notes"]
    assert notes[-1] == f"The report is {tmp_path / 'report.html'}"
    assert "No configuration has learnt" in (tmp_path / "report.html").read_text("utf-8")
