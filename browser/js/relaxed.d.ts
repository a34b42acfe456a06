// browser/bindgen writes this list, and says what it is for.

declare const ranges: [start: number, end: number][];
export default ranges;
