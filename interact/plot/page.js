// Draws each figure of the page, fits it to the window's width, and saves it as SVG.

const LEGENDS = ["legend", "legend2"];
const LEGEND_WIDTH_PIXELS = 130;
// In a narrow window, the panels shrink to this fraction of their width. Below that, the whole figure is scaled.
const MIN_WIDTH_RATIO = 0.7;
// A wide window stretches a figure by at most this factor.
const MAX_WIDTH_RATIO = 1.3;

function getSideLegendUpdate(baseLayout) {
  const update = { "margin.t": baseLayout.margin.t, height: baseLayout.height };
  for (const name of LEGENDS) {
    const { x = null, y = null } = baseLayout[name] ?? {};
    Object.assign(update, makeLegendUpdate(name, { orientation: "v", x, y, yref: "paper" }));
  }
  return update;
}

function makeLegendUpdate(legend, settings) {
  return Object.fromEntries(Object.entries(settings).map(([key, value]) => [`${legend}.${key}`, value]));
}

// Stacks the legends above the panels. Their heights are known only after they are drawn.
async function moveLegendsAbove(graph, baseLayout) {
  const horizontal = { orientation: "h", x: 0, y: 1, yref: "container", yanchor: "top", maxheight: 1000 };
  await Plotly.relayout(graph, Object.assign({}, ...LEGENDS.map((name) => makeLegendUpdate(name, horizontal))));
  const heights = LEGENDS.map((name) => graph.querySelector(`g.${name} .bg`)?.height.baseVal.value ?? 0);
  const legendsHeight = heights[0] + heights[1];
  const height = baseLayout.height + legendsHeight;
  const titleLineCount = baseLayout.title?.text ? baseLayout.title.text.split("<br>").length : 0;
  const top = titleLineCount ? 37 + 18 * titleLineCount : 30; // under the title and the toolbar
  await Plotly.relayout(graph, {
    height,
    "margin.t": baseLayout.margin.t + legendsHeight + 10,
    "legend.y": 1 - top / height,
    "legend2.y": 1 - (top + heights[0]) / height,
  });
}

async function fitToContainer(container, graph, baseLayout) {
  const availableWidth = container.clientWidth;
  const panelsWidth = baseLayout.width - LEGEND_WIDTH_PIXELS;
  const width = Math.min(MAX_WIDTH_RATIO * baseLayout.width, Math.max(availableWidth, MIN_WIDTH_RATIO * panelsWidth));
  await Plotly.relayout(graph, { width, ...getSideLegendUpdate(baseLayout) });
  if (availableWidth < panelsWidth) await moveLegendsAbove(graph, baseLayout);
  const scale = Math.min(1, availableWidth / width);
  graph.style.transform = `scale(${scale})`;
  container.style.height = `${scale * graph.layout.height}px`;
}

// Saves the figure at its original size, without controls. The title states the slider's position.
function saveAsSvg(graph, baseLayout, name) {
  const layout = structuredClone(graph.layout);
  for (const key of [...LEGENDS, "margin"]) layout[key] = baseLayout[key];
  const [slider] = layout.sliders ?? [];
  const step = slider ? (slider.currentvalue?.prefix ?? "") + slider.steps[slider.active].label : "";
  const text = [layout.title?.text, step].filter(Boolean).join(", ");
  const title = { x: 0, xref: "paper", y: 1, yanchor: "top", pad: { t: 10 }, font: { size: 14 }, ...layout.title, text };
  const image = { data: graph.data, layout: { ...layout, title, sliders: [], updatemenus: [] } };
  const filename = [name, ...step.split(" ")].filter(Boolean).join("-");
  const { width, height } = baseLayout;
  return Plotly.downloadImage(image, { format: "svg", filename, width, height });
}

async function drawFigure(element) {
  const container = element.querySelector(".frame");
  const graph = element.querySelector(".plotly-graph-div");
  const { data, layout } = JSON.parse(element.querySelector("script").textContent);
  const baseLayout = structuredClone({ width: 800, height: 450, ...layout, margin: { t: 60, ...layout.margin } });
  const save = () => saveAsSvg(graph, baseLayout, element.dataset.name);
  const downloadButton = { name: "Download as SVG", icon: Plotly.Icons.camera, click: save };
  const modeBarButtons = [[downloadButton], ["zoom2d", "pan2d", "resetScale2d"]];
  await Plotly.newPlot(graph, data, layout, { displaylogo: false, modeBarButtons });
  element.querySelector(".picture").onclick = (event) => {
    event.preventDefault();
    save();
  };

  let pendingResize = Promise.resolve();
  let lastWidth = 0;
  new ResizeObserver(() => {
    if (container.clientWidth === lastWidth) return;
    lastWidth = container.clientWidth;
    pendingResize = pendingResize
      .then(() => fitToContainer(container, graph, baseLayout))
      .then(() => (element.dataset.width = lastWidth));
  }).observe(container);
}

document.querySelectorAll("figure").forEach(drawFigure);
