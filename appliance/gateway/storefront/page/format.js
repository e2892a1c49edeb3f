export const count = (number) => number.toLocaleString("en-US");

export const brief = (number) =>
  number.toLocaleString("en-US", { notation: "compact", maximumSignificantDigits: 3 });

/** Cents, or three digits of a smaller amount. Never rounded up, so no balance is overstated. */
export function money(nano, currency, exact = false) {
  const amount = nano / 1e9;
  const small = amount ? 2 - Math.floor(Math.log10(Math.abs(amount))) : 0;
  return amount.toLocaleString("en-US", {
    style: "currency",
    currency,
    roundingMode: "trunc",
    minimumFractionDigits: 2,
    maximumFractionDigits: exact ? 9 : Math.min(9, Math.max(2, small)),
  });
}

export const day = (when, year) =>
  new Date(when).toLocaleDateString("en-US", { timeZone: "UTC", month: "short", day: "numeric", year });
