"use strict";

const MIN_ROWS_TO_FILTER = 8;
const collator = new Intl.Collator(undefined, { numeric: true });

function compareCells(first, second) {
  const [a, b] = [first, second].map((text) => (text ? Number(text.replaceAll(",", "")) : NaN));
  return Number.isNaN(a - b) ? collator.compare(first, second) : a - b;
}

function enableSorting(table) {
  const headers = [...table.tHead.rows[0].cells];
  headers.forEach((header, column) => {
    header.addEventListener("click", () => {
      const direction = header.ariaSort === "ascending" ? -1 : 1;
      headers.forEach((other) => other.removeAttribute("aria-sort"));
      header.ariaSort = direction > 0 ? "ascending" : "descending";
      const getText = (row) => row.cells[column].textContent;
      const rows = [...table.tBodies[0].rows];
      table.tBodies[0].append(...rows.sort((a, b) => direction * compareCells(getText(a), getText(b))));
    });
  });
}

function enableFiltering(table) {
  const rows = [...table.tBodies[0].rows];
  if (rows.length < MIN_ROWS_TO_FILTER) return;
  const cards = [...table.closest("section").querySelectorAll("figure")];
  const input = Object.assign(document.createElement("input"), { type: "search", placeholder: "Filter" });
  input.ariaLabel = "Filter the table";
  input.addEventListener("input", () => {
    const query = input.value.toLowerCase();
    for (const row of rows) {
      row.hidden = ![...row.cells].some((cell) => cell.textContent.toLowerCase().includes(query));
    }
    const names = new Set(rows.filter((row) => !row.hidden).map((row) => row.cells[0].textContent));
    for (const card of cards) card.hidden = !names.has(card.querySelector("b").textContent);
  });
  table.parentElement.before(input);
}

// Plotly reads tags in its labels.
function escapeLabel(text) {
  return text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}

function enableExplorer(data) {
  const [x, y] = data.coordinates;
  const levels = Uint8Array.from(atob(data.levels), (character) => character.charCodeAt(0));
  const type = document.createElement("canvas").getContext("webgl") ? "scattergl" : "scatter";
  const size = Math.min(7, Math.max(3, 300 / Math.sqrt(x.length)));

  function createTrace(name, isSelected, getMarker) {
    const cells = [...x.keys()].filter(isSelected);
    const [cellX, cellY] = [x, y].map((values) => cells.map((cell) => values[cell]));
    const marker = { size, ...getMarker(cells) };
    const label = { name: escapeLabel(name), hoverinfo: "name", hoverlabel: { namelength: -1 } };
    return { type, mode: "markers", x: cellX, y: cellY, marker, ...label };
  }

  function createGroupTraces({ labels, colors, codes }) {
    return [...labels, "none"].map((label, code) =>
      createTrace(
        label,
        (cell) => codes[cell] === (code < labels.length ? code : -1),
        () => ({ color: colors[code] ?? "#bbb" }),
      ),
    );
  }

  function createProteinTraces(index) {
    const values = levels.subarray(index * x.length, (index + 1) * x.length);
    const cmax = data.maxLogLevels[index];
    const counts = [0, 1, 3, 10, 30, 100, 300, 1000, 3000, 10000];
    const colorbar = { tickvals: counts.map(Math.log1p), ticktext: counts, title: { text: "denoised" } };
    const isMissing = (cell) => values[cell] === data.missingLevel;
    const getMarker = (cells) => {
      const color = cells.map((cell) => (cmax * values[cell]) / (data.missingLevel - 1));
      return { color, colorscale: "Viridis", cmin: 0, cmax, colorbar };
    };
    return [
      createTrace("not measured", isMissing, () => ({ color: "#ddd" })),
      createTrace(data.proteins[index], (cell) => !isMissing(cell), getMarker),
    ];
  }

  const select = document.getElementById("color");
  select.append(...[...data.groupings.map(({ name }) => name), ...data.proteins].map((name) => new Option(name)));

  function drawPlot() {
    const grouping = data.groupings[select.selectedIndex];
    const traces = grouping
      ? createGroupTraces(grouping)
      : createProteinTraces(select.selectedIndex - data.groupings.length);
    const layout = {
      xaxis: { visible: false },
      yaxis: { visible: false, scaleanchor: "x" },
      margin: { t: 30, r: 10, b: 10, l: 10 },
      legend: { itemsizing: "constant" },
      showlegend: Boolean(grouping),
      uirevision: "zoom",
    };
    const modeBarButtons = [["zoom2d", "pan2d", "resetScale2d"]];
    Plotly.react("umap", traces, layout, { displaylogo: false, responsive: true, modeBarButtons });
  }

  select.addEventListener("change", drawPlot);
  drawPlot();
}

for (const table of document.querySelectorAll(".table-container table")) {
  enableSorting(table);
  enableFiltering(table);
}
enableExplorer(JSON.parse(document.getElementById("explorer").textContent));
