// The page is whole without this. It adds hiding a run, stepping through pictures, and reading values off a curve.
const all = (selector, root = document) => [...root.querySelectorAll(selector)];

for (const box of all("input[type=checkbox]")) {
  box.onchange = () => all(`[data-run="${box.value}"]`).forEach((part) => part.classList.toggle("off", !box.checked));
}

for (const slider of all("input[type=range]")) {
  const frames = slider.previousElementSibling;
  slider.oninput = () => {
    frames.classList.add("moved");
    [...frames.children].forEach((frame, number) => frame.classList.toggle("off", number !== slider.valueAsNumber));
  };
}

for (const chart of all("svg.lines")) {
  const readout = chart.nextElementSibling;
  chart.onpointerleave = () => (readout.textContent = "");
  chart.onpointermove = (event) => {
    const { x } = new DOMPoint(event.clientX, event.clientY).matrixTransform(chart.getScreenCTM().inverse());
    const lines = all("g:not(.off)", chart).map((curve) => {
      const gaps = [...curve.querySelector("polyline").points].map((point) => Math.abs(point.x - x));
      const [place, value] = curve.dataset.readings.split(" ")[gaps.indexOf(Math.min(...gaps))].split(",");
      return `${curve.dataset.label}: ${value} at ${Number(place).toLocaleString("en")}`;
    });
    readout.textContent = lines.join("\n");
  };
}
