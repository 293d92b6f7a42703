// A figure is drawn when it comes near the screen, so that a page with thousands still opens.
const plots = [...document.querySelectorAll(".plot")];

function draw(plot) {
  if (plot.data) return;
  const { data, layout } = JSON.parse(plot.dataset.figure);
  Plotly.newPlot(plot, data, layout, { displayModeBar: false, responsive: true });
  if (!plot.dataset.names) return;
  // Plotly would read tags in a name, so the caption shows it instead.
  const names = JSON.parse(plot.dataset.names);
  const output = plot.parentNode.querySelector("output");
  plot.on("plotly_hover", ({ points }) => (output.textContent = names[points[0].curveNumber]));
  plot.on("plotly_unhover", () => (output.textContent = ""));
}

const nearby = new IntersectionObserver(
  (entries) => entries.forEach((entry) => entry.isIntersecting && draw(entry.target)),
  { rootMargin: "800px" },
);
plots.slice(0, 12).forEach(draw);
plots.forEach((plot) => nearby.observe(plot));
addEventListener("beforeprint", () => plots.forEach(draw));

document.querySelector("input[type=search]")?.addEventListener("input", ({ target }) => {
  const wanted = target.value.trim().toLowerCase();
  for (const section of document.querySelectorAll("input[type=search] ~ section")) {
    const items = [...section.querySelectorAll("tbody tr, figure")];
    for (const item of items) {
      item.hidden = !item.querySelector("td, b").textContent.toLowerCase().includes(wanted);
    }
    section.hidden = items.every((item) => item.hidden);
  }
  plots.filter((plot) => plot.data && plot.offsetParent).forEach(Plotly.Plots.resize);
});
