// A click on a heading sorts by that column, and another reverses it. Empty cells stay last.
const collator = new Intl.Collator("en", { numeric: true });

function key(cell) {
  const value = cell.dataset.value;
  if (value === undefined) return (cell.querySelector("summary") ?? cell).textContent.trim() || null;
  return value === "" ? null : Number(value);
}

for (const heading of document.querySelectorAll("table.sortable th")) {
  heading.addEventListener("click", () => {
    const body = heading.closest("table").tBodies[0];
    const descending = heading.ariaSort ? heading.ariaSort === "ascending" : !heading.matches(".left");
    const order = (a, b) => (typeof a === "number" ? a - b : collator.compare(a, b)) * (descending ? -1 : 1);
    const rows = [...body.rows].map((row) => [key(row.cells[heading.cellIndex]), row]);
    rows.sort(([a], [b]) => (a === null || b === null ? (a === null) - (b === null) : order(a, b)));
    for (const other of heading.parentElement.cells) other.removeAttribute("aria-sort");
    heading.setAttribute("aria-sort", descending ? "descending" : "ascending");
    body.append(...rows.map(([, row]) => row));
    heading.closest(".frame").scrollTop = 0;
  });
}

// A row stays if each word that is typed is in its names, its shape or its choice.
document.querySelector("#filter").addEventListener("input", ({ target }) => {
  const words = target.value.toLowerCase().split(/\s+/);
  const rows = [...document.querySelectorAll("#layers tbody tr")];
  for (const row of rows) {
    const text = [row.firstChild.textContent, row.dataset.shape, row.lastChild.textContent].join(" ").toLowerCase();
    row.hidden = !words.every((word) => text.includes(word));
  }
  const shown = rows.filter((row) => !row.hidden).length;
  target.nextElementSibling.value = target.value ? `${shown} of ${rows.length} rows` : "";
});

// Unlike navigator.clipboard, this works over plain HTTP too, and at worst leaves the text selected.
for (const button of document.querySelectorAll(".code button")) {
  button.addEventListener("click", () => {
    getSelection().selectAllChildren(button.previousElementSibling);
    if (document.execCommand("copy")) button.textContent = "Copied";
  });
  button.addEventListener("blur", () => (button.textContent = "Copy"));
}
