"""The page, as headless Chromium shows it."""

import html
import json
import os
import re
import runpy
import shutil
import subprocess

import pytest

import tilewright
from tests.report.kernels import matmul, transpose
from tilewright import report
from tilewright.ir.buffers import Scope

HOSTILE = "</script></pre><img src=x onerror=\\\"document.title='broken'\\\"> &amp; é"
HOSTILE_SCRIPT = f"""\
import tilewright.language as T

@T.prim_func
def kernel(x: T.Tensor((8,), "float32")):
    with T.Kernel(1, threads=8, prelude="// {HOSTILE}"):
        T.print(x[0], "{HOSTILE}")
"""

# Plays the user, and leaves what it saw in the document.
VISIT = """
const texts = (root, selector) => [...root.querySelectorAll(selector)].map((each) => each.textContent);
const press = (element) => element.dispatchEvent(new MouseEvent("click", { bubbles: true }));
const shown = () => [...document.querySelectorAll("article")].filter((each) => each.offsetHeight);
const withText = (root, kind, text) => [...root.querySelectorAll(kind)].find((e) => e.textContent.includes(text));
const inView = (line) => {
  const [own, pane] = [line, line.parentElement].map((each) => each.getBoundingClientRect());
  return own.top >= pane.top && own.bottom <= pane.bottom;
};
const [product, transposed, hostile] = document.querySelectorAll("article");
const seen = { shownAtFirst: shown().map((each) => texts(each, "h1")[0]) };

press(withText(product, ".python .line", "# load"));
seen.cudaOfLoad = texts(product, ".cuda .chosen");
seen.scrolledToLoad = inView(product.querySelector(".cuda .chosen"));
press([...product.querySelectorAll(".cuda [data-at]")].find((line) => line.textContent.includes("wgmma_m64")));
seen.pythonOfProduct = texts(product, ".python .chosen");

const canvas = product.querySelector("canvas");
const box = canvas.getBoundingClientRect();
seen.holders = [[0, 0], [9, 5], [77, 126], [127, 64]].map(([row, column]) => {
  const clientX = box.left + ((column + 0.5) * box.width) / 128;
  const clientY = box.top + ((row + 0.5) * box.height) / 128;
  canvas.dispatchEvent(new MouseEvent("mousemove", { clientX, clientY }));
  return canvas.nextElementSibling.value;
});
const pixels = new Uint32Array(canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data.buffer);
seen.colours = new Set(pixels).size;

seen.roles = [...product.querySelectorAll(".role")].map((role) => texts(role, ".step span").join("; "));
seen.rings = texts(product, ".ring");
seen.buffers = texts(product, ".buffer title");
press(withText(product, ".passes button", "split_roles"));
seen.passes = texts(product, ".passes pre:not([hidden])");

press(withText(document, "main > nav button", "transpose"));
seen.shownLater = shown().map((each) => texts(each, "h1")[0]);
seen.opensAt = texts(transposed, ".python .chosen");
seen.conflicts = texts(transposed, ".conflicted text");
seen.hostile = [".file", ".python", ".cuda", ".passes pre"].map((selector) => texts(hostile, selector)[0]);
seen.images = document.images.length;
seen.overflow = document.documentElement.scrollWidth - innerWidth;
document.body.textContent = JSON.stringify(seen);
"""


@pytest.fixture(scope="module")
def inspections(inspect, tmp_path_factory):
    file = tmp_path_factory.mktemp("script") / "<img src=x>.py"
    file.write_text(HOSTILE_SCRIPT, encoding="utf-8")
    hostile = tilewright.compile(runpy.run_path(str(file))["kernel"])
    return [inspect(kernel) for kernel in (matmul(), transpose(32), hostile)]


@pytest.fixture(scope="module")
def seen(inspections, tmp_path_factory):
    if not (browser := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on PATH")
    folder = tmp_path_factory.mktemp("page")
    visit = f"<script>try {{ {VISIT} }} catch (error) {{ document.body.textContent = error.stack; }}</script>"
    (page := folder / "page.html").write_text(report.as_page(inspections) + visit, encoding="utf-8")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync dump-dom window-size=1200,900" + " no-sandbox" * (os.geteuid() == 0)
    command = [
        browser,
        *(f"--{flag}" for flag in flags.split()),
        f"--user-data-dir={folder / 'profile'}",
        page.as_uri(),
    ]
    document = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, check=True).stdout
    body = html.unescape(re.search(r"(?s)<body>(.*)</body>", document)[1])
    assert body.startswith("{"), body[:500]
    return json.loads(body)


def test_one_kernel_shows_at_a_time(seen):
    assert (seen["shownAtFirst"], seen["shownLater"]) == (["matmulsm_90a"], ["transposesm_90a"])
    assert seen["overflow"] <= 0


def test_lines_are_linked_both_ways(seen):
    assert any("tma_load" in line for line in seen["cudaOfLoad"]) and seen["scrolledToLoad"]
    assert not any("wgmma" in line for line in seen["cudaOfLoad"])
    assert [line.endswith("# product") for line in seen["pythonOfProduct"]] == [True]


def test_the_picture_of_a_fragment_is_its_layout(seen, inspections):
    layouts = inspections[0].launches[0].first(lambda kernel: kernel.placement).layouts
    layout = next(layout for buffer, layout in layouts.items() if buffer.scope is Scope.FRAGMENT)
    found = [
        [*map(int, re.fullmatch(r"\[(\d+), (\d+)\] is value (\d+) of thread (\d+)", t).groups())]
        for t in seen["holders"]
    ]
    assert [numbers[:2] for numbers in found] == [[0, 0], [9, 5], [77, 126], [127, 64]]
    assert all(layout.element(thread, register) == element for *element, register, thread in found)
    assert seen["colours"] > 128


def test_the_pipeline_shows_roles_and_stages(seen):
    consumers, producer = seen["roles"]
    assert re.search("wait on a_full.*wgmma into total.*arrive on a_empty", consumers)
    assert re.search("wait on a_empty.*TMA load of a.*TMA load of b", producer) and "wgmma" not in producer
    assert re.fullmatch(r"a, b012\d* stages, filled by the producer", *seen["rings"])


def test_the_map_shows_buffers_and_their_conflicts(seen):
    assert re.fullmatch(r"a: bytes 0 to [\d,]+; 128 x 64 float16, \d stages, 128-byte swizzle", seen["buffers"][0])
    assert seen["conflicts"] == ["tile 32 x 32 float32 32-way bank conflict"]
    assert [line.endswith("# columns") for line in seen["opensAt"]] == [True]


def test_a_pass_can_be_chosen(seen):
    (text,) = seen["passes"]
    assert "Role(" in text and "Gemm(" in text


def test_users_text_stays_text(seen):
    file, *listings = seen["hostile"]
    assert file == "<img src=x>.py" and seen["images"] == 0
    assert all("</script></pre><img src=x onerror=" in listing and "&amp; é" in listing for listing in listings)


def test_the_page_needs_nothing_else(inspections):
    assert not re.search(r"<link|<img|<script [^>]*src|url\(|@import|https?:", report.as_page(inspections))


def test_a_notebook_shows_the_same_page_in_a_sandbox(inspections):
    kernel = tilewright.compile(matmul().prim_func, target="sm_90a")
    frame = re.fullmatch(r'<iframe srcdoc="([^"]*)" sandbox="allow-scripts" [^<]*></iframe>', kernel._repr_html_())
    assert html.unescape(frame[1]) == report.as_page(inspections[:1])
