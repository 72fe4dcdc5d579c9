// Text that remembers who guessed each character, however it is cut and joined.

const MARKS = { target: "t", draft: "d", lookup: "l", grammar: "g" };
const SOURCES = { d: "draft", l: "lookup", g: "grammar" };

export class Sourced {
  /** `marks` has one letter for each UTF-16 unit of `text`. */
  constructor(text = "", marks = MARKS.target.repeat(text.length)) {
    this.text = text;
    this.marks = marks;
  }

  static from(text, source) {
    return new Sourced(text, (MARKS[source] ?? MARKS.target).repeat(text.length));
  }

  static joinLines(lines) {
    const join = (field, separator) => lines.map((line) => line[field]).join(separator);
    return new Sourced(join("text", "\n"), join("marks", MARKS.target));
  }

  concat(other) {
    return new Sourced(this.text + other.text, this.marks + other.marks);
  }

  slice(start, end) {
    return new Sourced(this.text.slice(start, end), this.marks.slice(start, end));
  }

  trim() {
    return this.slice(this.text.length - this.text.trimStart().length, this.text.trimEnd().length);
  }

  /** The lines, each with the offset at which it starts. */
  lines() {
    let start = 0;
    return this.text.split("\n").map((text) => {
      const line = this.slice(start, start + text.length - (text.endsWith("\r") ? 1 : 0));
      line.start = start;
      start += text.length + 1;
      return line;
    });
  }

  /** The stretches with one source. The model's own tokens have none. */
  runs() {
    return Array.from(this.marks.matchAll(/t+|d+|l+|g+/g), ({ 0: run, index }) => ({
      text: this.text.slice(index, index + run.length),
      source: SOURCES[run[0]],
    }));
  }
}
