"""The report in a browser."""

import shutil

import numpy as np
import pytest
from helpers import fit_model
from playwright.sync_api import sync_playwright

import totalvi as tv

MARKUP = "</script><img src=x onerror=alert(1)>"
GET_TRACES = "document.getElementById('umap').data"


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_page_colors_sorts_and_filters_and_loads_nothing(mdata, tmp_path):
    mdata["prot"].var_names = [MARKUP, *mdata["prot"].var_names[1:]]
    obs = mdata["rna"].obs
    obs["cell_type"] = obs["cell_type"].cat.rename_categories({"type1": MARKUP})
    model, path, events = fit_model(mdata, max_epochs=20), tmp_path / "report.html", []
    tv.report(model, mdata, path, groupby="cell_type", title=MARKUP)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.on("pageerror", lambda error: events.append(error))
        page.on("console", lambda message: message.type == "error" and events.append(message.text))
        page.on(
            "request", lambda request: request.url[:5] != "data:" and events.append(request.url)
        )
        page.goto(path.as_uri())
        assert page.inner_text("h1") == MARKUP
        assert page.locator("h2").all_inner_texts()[:2] == ["Cell types", "What needs attention"]
        assert not page.locator("#umap .no-webgl").count()
        assert MARKUP in page.locator("#umap .legendtext").all_text_contents()
        sizes = page.evaluate(f"{GET_TRACES}.map(trace => trace.x.length)")
        assert sorted(sizes) == [0, *sorted(obs["cell_type"].value_counts())]

        page.select_option("#color", label="protein3")
        colors = np.sort(page.evaluate(f"{GET_TRACES}[1].marker.color"))
        expected = np.sort(np.log1p(model.get_denoised_proteins()[0]["protein3"]))
        np.testing.assert_allclose(colors[:-2], expected[:-2], atol=0.03)

        section = page.locator("section", has=page.locator("figure"))
        assert section.locator("figure").count() == 8
        section.get_by_role("button", name="background count").click()
        levels = section.locator("tbody td:nth-child(4)").all_inner_texts()
        assert levels == sorted(levels, key=float)
        section.get_by_role("searchbox").fill("onerror")
        assert section.locator("tbody tr:visible td:first-child").all_inner_texts() == [MARKUP]
        assert section.locator("figure:visible b").all_inner_texts() == [MARKUP]
    assert events == [path.as_uri()]
