const collator = new Intl.Collator(undefined, { numeric: true });

function sortBy(header) {
  const table = header.closest("table");
  const direction = header.ariaSort === "ascending" ? -1 : 1;
  for (const other of table.tHead.rows[0].cells) other.ariaSort = null;
  header.ariaSort = direction === 1 ? "ascending" : "descending";

  const entries = [...table.tBodies[0].rows].map((row) => {
    const { dataset, textContent: text } = row.cells[header.cellIndex];
    // Numbers come first, then words, then blanks, in either direction: a missing score never leads.
    const kind = "value" in dataset ? 0 : text ? 1 : 2;
    return { row, kind, text, value: Number(dataset.value) };
  });
  entries.sort(
    (a, b) => a.kind - b.kind || direction * (a.kind ? collator.compare(a.text, b.text) : a.value - b.value),
  );
  table.tBodies[0].append(...entries.map((entry) => entry.row));
}

for (const header of document.querySelectorAll("th")) header.addEventListener("click", () => sortBy(header));
