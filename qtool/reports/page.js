function sortBy(heading) {
  const body = heading.closest("table").tBodies[0];
  const ascending = heading.getAttribute("aria-sort") !== "ascending";
  const compare = heading.classList.contains("number")
    ? (a, b) => (a.dataset.value ?? Number.MAX_VALUE) - (b.dataset.value ?? Number.MAX_VALUE)
    : (a, b) => a.textContent.localeCompare(b.textContent, undefined, { numeric: true });
  const cell = (row) => row.cells[heading.cellIndex];
  for (const row of [...body.rows].sort((a, b) => (ascending ? 1 : -1) * compare(cell(a), cell(b)))) body.append(row);
  for (const other of heading.parentElement.cells) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", ascending ? "ascending" : "descending");
}

for (const heading of document.querySelectorAll("th")) heading.addEventListener("click", () => sortBy(heading));
