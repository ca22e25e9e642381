"""The page, in real Chromium. Starting it is the dear part, so each test tells a long story."""

import re
import shlex
import shutil
import signal

import psutil
import pytest

from nccl_supervisor.proto.v1.observation_pb2 import BlindSpot
from support.monitored import ENV, HTTP, TOKEN, Site
from support.sandbox import DEADLINE_S, NEVER, SUPERVISOR, wait_for
from support.scripted import FETCH

MARKUP = '<img id="injected" src="icon.svg" onload="document.title=1"><b>bold</b>'
QUIET = ["--disable-gpu", "--disable-quic", "--no-proxy-server", "--disable-background-networking"]
OUT_OF_MEMORY = "CUDA out of memory. " * 8 + "/a/long/path" * 40 + " " * 400 + "^" * 400
# The parts that scroll sideways, and those of the banner that hide some of their text.
OVERFLOWING = """() => [...document.querySelectorAll("html, main *")]
  .filter((each) => each.clientWidth && !each.matches(".scrolls"))
  .filter((each) => each.scrollWidth > each.clientWidth + 1
    || (each.closest("#banner") && each.scrollHeight > each.clientHeight + 4))
  .map((each) => `${each.tagName}.${each.className}`)"""
OBEYS_FILES = """
import os, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
while True:
    dist.all_reduce(torch.ones(1))
    time.sleep(0.05)
    if os.path.exists("hang") and dist.get_rank() == 1:
        time.sleep(3600)
    together = torch.tensor(float(os.path.exists("block")))
    dist.all_reduce(together)
    while together and os.path.exists("block"):
        time.sleep(0.05)
"""


@pytest.fixture
def page():
    chromium = next(filter(None, map(shutil.which, ["chromium-headless-shell", "chromium", "chromium-browser"])), None)
    if not chromium:
        pytest.skip("needs chromium or chromium-headless-shell on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium, args=QUIET) as browser:
        opened, errors = browser.new_page(), []
        opened.set_default_timeout(DEADLINE_S * 1000)
        opened.on("pageerror", lambda error: errors.append(error.message))
        # A breach of the content security policy shows here. So does each failed request, which the story has.
        opened.on("console", lambda line: "Failed to load resource" in line.text or errors.append(line.text))
        yield opened
        assert errors == []


def see(page, selector, text=None):
    page.locator(selector, has_text=text).first.wait_for()


def expect_everywhere(page, sandbox, site, job, words, condition):
    """Every display says that the job is in this condition, and none that it trains."""
    see(page, "#banner h1", re.compile(f"^{words}"))
    assert page.locator("#banner.good").count() == 0
    site.wait_for_metric(job, f"condition:{condition}", 1)
    site.wait_for_metric(job, "training", 0)
    assert sandbox.command("status", job).stdout.splitlines()[1].startswith(words.upper())


def test_a_group_that_we_cannot_read_shows_while_it_lasts(daemon, start_job, page):
    job = start_job(daemon, "llama")
    job.blind_spots = [BlindSpot(backend="<b>ucc", groups=["0"])]
    page.goto(daemon.site.url)
    page.fill("#token", TOKEN)
    page.press("#token", "Enter")
    see(page, "#banner h1", "Partly unwatched")
    see(page, "#unwatched", 'not watching the default group on ranks 0-3: we cannot read the backend "<b>ucc"')

    job.blind_spots = []
    see(page, "#banner h1", re.compile("^Training$"))
    assert page.locator("#unwatched").is_hidden()


def test_kept_state_shows(daemon, start_job, page):
    job = start_job(daemon, "llama")
    keeping = {"stage": "READY", "step": 4212, "step_s": 0.25, "held": [{"id": 1, "step": 4210}], "bytes": 1 << 30}
    job.facts = {rank: {"keeping": keeping} for rank in range(job.size)}
    job.facts[1] = {"keeping": keeping | {"trouble": "<b>weights is not finite"}}
    page.goto(daemon.site.url)
    page.fill("#token", TOKEN)
    page.press("#token", "Enter")

    see(page, "#banner .figures", re.compile("Step4,212Steps a second4Kept step4,210Keeping costs4 GiB"))
    see(page, "#keeping-trouble", "not keeping new steps: on rank 1, <b>weights is not finite")
    daemon.site.wait_for_metric("llama", "kept_step", 4210)
    daemon.site.wait_for_metric("llama", "keeping_trouble", 1)


def test_a_night_on_call(daemon, start_job, page):
    job, urls = start_job(daemon, "<i>llama"), []
    page.on("request", lambda request: urls.append(request.url))

    # Nothing shows without the right token.
    page.goto(daemon.site.url)
    page.fill("#token", "wrong")
    page.press("#token", "Enter")
    see(page, "#refused")
    assert "llama" not in page.content()
    page.fill("#token", TOKEN)
    page.press("#token", "Enter")
    see(page, "#banner h1", re.compile("^Training$"))
    assert page.locator(".node h3").all_inner_texts() == ["node-0", "node-1"]

    # With no reload, a wait shows who waits for whom.
    job.hang(2)
    see(page, "#banner h1", "Waiting for")
    see(page, ".wait", re.compile(r"ranks 0-1, 3 on .*train\.py:88.*waiting for.*rank 2 on node-1.*data\.py:41"))
    page.get_by_label("rank 2: awaited").click()
    see(page, ".picked", "4002")

    # An exception that is markup stays text.
    job.crash(2, MARKUP)
    see(page, "#banner h1", "Training again")
    see(page, "#banner .lead", MARKUP)
    see(page, "#incidents pre", f"ValueError: {MARKUP}")
    assert page.locator("#injected").count() == 0
    assert (page.locator(".bar .training").count(), page.locator(".bar .lost").count()) == (2, 1)
    page.click(".tabs button[value='0']")
    see(page, "#incidents pre", "loss.backward()")

    # A large job shows the node that stands out, and a square for each of the others.
    start_job(daemon, "large", nodes=32, workers=16).hang(333)
    page.click("nav a")
    see(page, "a.job >> nth=0", "large")
    assert page.locator("a.job h3").all_inner_texts() == ["large", "<i>llama"]
    page.goto(f"{daemon.site.url}#job=large-id&token={TOKEN}")
    see(page, ".legend", "1 awaited")
    see(page, ".legend", "511 waiting")
    assert (page.locator(".node h3").all_inner_texts(), page.locator(".map span").count()) == (["node-20"], 32)
    assert "token" not in page.url

    # A frozen supervisor is lost until it answers again, and a dead one for good.
    page.evaluate("() => { AbortSignal.timeout = AbortSignal.timeout.bind(AbortSignal, 500); }")
    daemon.process.send_signal(signal.SIGSTOP)
    see(page, "#lost", "Lost the supervisor")
    page.evaluate("() => { AbortSignal.timeout = () => undefined; }")
    daemon.process.send_signal(signal.SIGCONT)
    page.locator("#lost").wait_for(state="hidden")
    daemon.process.kill()
    see(page, "#lost", "This is how things stood at")
    assert "large" in page.inner_text("#banner")

    assert {url.startswith(daemon.site.url) and "s3cret" not in url for url in urls} == {True}


def test_a_job_that_stands_still_is_never_green(sandbox, daemon, start_job, page):
    job, site = start_job(daemon, "llama"), daemon.site
    page.goto(f"{site.url}#token={TOKEN}")
    see(page, "#banner.good h1", "Training")
    page.get_by_label("rank 2: running").focus()

    job.every_rank(stopped=True, silent=True)
    expect_everywhere(page, sandbox, site, "llama", "In trouble", "in_trouble")
    assert page.evaluate("() => document.activeElement.ariaLabel") == "rank 2: stopped"
    job.every_rank(collectives_per_s=0)
    expect_everywhere(page, sandbox, site, "llama", "Quiet", "quiet")

    job.every_rank()
    assert sandbox.command("hold", "llama", "--for=1h").returncode == 0
    see(page, "#banner.good .reason", "on hold")
    job.facts = {2: {"silent": True, "dumped_site": FETCH | {"line": 77}}}
    job.hang(2)
    expect_everywhere(page, sandbox, site, "llama", "Held", "held")
    see(page, ".wait", re.compile(r"ranks 0-1, 3 on .*waiting for.*rank 2 on node-1.*data\.py:77"))

    job.close()
    expect_everywhere(page, sandbox, site, "llama", "Unreachable", "unreachable")


def test_from_an_empty_list_to_a_daemons_restart(sandbox, daemon, start_job, page):
    # The command of the empty list starts a job under this daemon.
    page.goto(f"{daemon.site.url}#token={TOKEN}")
    program, *arguments = shlex.split(page.inner_text("#empty .command"))
    sandbox.script("", "train.py")
    assert program == "supervisor"
    sandbox.spawn(*SUPERVISOR, *arguments, env=ENV).finish()
    see(page, "a.job", "Succeeded")

    # A job fails for want of nodes, and the focus stays on a row while the list changes around it.
    page.locator("a.job").focus()
    flags = ["--job=alone", "--nnodes=2", "--rdzv-conf=join_timeout=0.2", f"--supervisor={daemon.address}"]
    sandbox.run(*flags, "train.py", env=ENV, status=1)
    reason = "only 1 of 2 nodes came in 0.2 s"
    see(page, "a.job", re.compile(f"Failed.*{reason}"))
    assert "Succeeded" in page.evaluate("() => document.activeElement.innerText")
    assert [reason in sandbox.command(command, "alone").stdout for command in ("status", "incidents")] == [True, True]

    # A long exception fits a desktop and a phone.
    start_job(daemon, "llama").crash(2, OUT_OF_MEMORY)
    page.goto(f"{daemon.site.url}#job=llama-id")
    see(page, "#banner h1", "Training again")
    see(page, "#incidents .traceback")
    for width in (1280, 360):
        page.set_viewport_size({"width": width, "height": 700})
        assert page.evaluate(OVERFLOWING) == []

    # Without its server the page no longer claims that the job trains, and ages go on.
    daemon.process.terminate()
    daemon.finish(143)
    see(page, "#banner h1", "Last seen: Training again")
    ages = [(selector, page.inner_text(selector)) for selector in ("#silence", "#banner p:has-text('Last incident')")]
    wait_for(lambda: all(page.inner_text(selector) != text for selector, text in ages), "the ages to grow")

    # The next daemon lists them all, and does not know what became of the one that ran.
    site = Site(sandbox.serve(HTTP, env=ENV))
    page.goto(f"{site.url}#token={TOKEN}")
    see(page, "a.job", re.compile(f"Failed.*{reason}"))
    assert sorted(page.locator("a.job strong").all_inner_texts()) == ["Failed", "Succeeded", "Unknown"]
    assert (site.metrics("alone")["condition:failed"], site.metrics("llama")) == (1, {})


@pytest.mark.long
def test_a_real_job_that_stands_still_is_never_green(sandbox, daemon, page):
    flags = ["--job=llama", "--nproc-per-node=2", f"--hang-timeout={NEVER}", f"--supervisor={daemon.address}"]
    job, site = sandbox.start(*flags, f"--node-timeout={NEVER}", sandbox.script(OBEYS_FILES), env=ENV), daemon.site
    site.wait_for_metric("llama", "training", 1)
    page.goto(f"{site.url}#token={TOKEN}")
    see(page, "#banner.good h1", "Training")

    workers = [psutil.Process(rank["pid"]) for rank in sandbox.json("status")[0]["ranks"]]
    for worker in workers:
        worker.suspend()
    expect_everywhere(page, sandbox, site, "llama", "In trouble", "in_trouble")
    for worker in workers:
        worker.resume()
    see(page, "#banner.good h1", "Training")

    (sandbox.folder / "block").touch()
    expect_everywhere(page, sandbox, site, "llama", "Quiet", "quiet")
    (sandbox.folder / "block").unlink()
    see(page, "#banner.good h1", "Training")

    assert sandbox.command("hold", "llama", "--for=1h").returncode == 0
    (sandbox.folder / "hang").touch()
    expect_everywhere(page, sandbox, site, "llama", "Held", "held")
    see(page, ".wait", re.compile(r"rank 0 on .*waiting for.*rank 1 on .*time\.sleep\(3600\)"))

    job.process.kill()
    expect_everywhere(page, sandbox, site, "llama", "Unreachable", "unreachable")
