// A figure is drawn when it comes near the screen, so that a page with thousands still opens.
const plots = [...document.querySelectorAll(".plot")];

function draw(plot) {
  if (plot.data) return;
  const { data, layout } = JSON.parse(plot.dataset.figure);
  Plotly.newPlot(plot, data, layout, { displayModeBar: false, responsive: true });
}

const nearby = new IntersectionObserver(
  (entries) => entries.forEach((entry) => entry.isIntersecting && draw(entry.target)),
  { rootMargin: "800px" },
);
plots.slice(0, 12).forEach(draw);
plots.forEach((plot) => nearby.observe(plot));
addEventListener("beforeprint", () => plots.forEach(draw));
