// From the caller's values to the fields of requests. Protobuf would turn a wrong one into text, or not name it.
import type { DescEnum } from "@bufbuild/protobuf";
import { type Duration, durationFromMs } from "@bufbuild/protobuf/wkt";

/** Bytes, or text such as `"2GiB"`. Units are powers of 1024, however they are spelled. */
export type Size = number | string;

export function newId(): string {
  return hex(crypto.getRandomValues(new Uint8Array(8)));
}

export function hex(bytes: Uint8Array): string {
  return Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join("");
}

/** It leaves out the value, which may be a secret. */
export function wrongType(name: string, wanted: string, value: unknown): TypeError {
  return new TypeError(`${name} must be ${wanted}, not ${value === null ? "null" : typeof value}`);
}

export function text(name: string, value: string): string {
  if (typeof value !== "string") throw wrongType(name, "a string", value);
  return value;
}

/** One string is a list of one, not of its letters. */
export function texts(name: string, values: string | readonly string[] | null | undefined): string[] {
  if (typeof values === "string") return [values];
  if (values != null && !Array.isArray(values)) throw wrongType(name, "a string or an array of strings", values);
  return (values ?? []).map((value, place) => text(`${name}[${place}]`, value));
}

export function textMap(name: string, values: Record<string, string> | null | undefined): Record<string, string> {
  if (values != null && (typeof values !== "object" || Symbol.iterator in values)) {
    throw new TypeError(`${name} must be a plain object of strings`);
  }
  return Object.fromEntries(Object.entries(values ?? {}).map(([key, value]) => [key, text(`${name}.${key}`, value)]));
}

/** Text such as "false" must not count as true. */
export function flag(name: string, value: boolean | undefined): boolean | undefined {
  if (value !== undefined && typeof value !== "boolean") throw wrongType(name, "true or false", value);
  return value;
}

/** Protobuf would read "755" as a decimal number. */
export function fileMode(mode: number | undefined): number | undefined {
  if (mode !== undefined && typeof mode !== "number") throw wrongType("mode", "a number such as 0o755", mode);
  return mode;
}

export function milliseconds(name: string, value: number): number {
  if (typeof value !== "number") throw wrongType(name, "a number of milliseconds", value);
  if (Number.isNaN(value)) throw new RangeError(`${name} must not be NaN`);
  return value;
}

export function duration(name: string, value: number | null | undefined): Duration | undefined {
  if (value == null) return undefined;
  if (!Number.isFinite(milliseconds(name, value))) throw new RangeError(`${name} must be finite`);
  return durationFromMs(Math.ceil(value));
}

export function byteCount(name: string, size: Size = 0): number {
  if (typeof size !== "string") {
    if (size === Infinity) return Number.MAX_SAFE_INTEGER;
    if (Number.isSafeInteger(size) && size >= 0) return size;
  }
  const found = typeof size === "string" && /^(\d+(?:\.\d+)?)\s*(?:([kmgt])i?)?b?$/.exec(size.trim().toLowerCase());
  if (!found) throw new RangeError(`${name} must be a number of bytes or a size such as 512MiB, not ${size}`);
  return Math.floor(Number(found[1]) * 1024 ** " kmgt".indexOf(found[2] ?? " "));
}

export function int64(name: string, size: Size | undefined): bigint {
  return BigInt(byteCount(name, size));
}

export function enumNumber(schema: DescEnum, name: string, word: string | null | undefined): number {
  if (word == null) return 0;
  const values = schema.values.slice(1);
  const found = values.find((value) => value.localName === text(name, word).trim().toUpperCase().replaceAll("-", "_"));
  if (found) return found.number;
  throw new RangeError(
    `${name} must be one of ${values.map((v) => v.localName.toLowerCase()).join(", ")}, not "${word}"`,
  );
}

/** A misspelled limit must not be ignored, and callers in JavaScript have no compiler to tell them. */
export function refuseUnknown(leftOver: object): void {
  const [name] = Object.keys(leftOver);
  if (name) throw new TypeError(`unexpected option "${name}"`);
}
