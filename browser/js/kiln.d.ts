// The glue that browser/bindgen writes.

export default function instantiate(options: {
  module_or_path: Response | BufferSource;
}): Promise<{ turn: () => number }>;
