// The mapping from attention weights to colors.

const COLOR_STOPS = [[21, 18, 43], [72, 28, 110], [160, 48, 126], [240, 100, 84], [253, 174, 112], [253, 244, 190]];
const PALETTE = Array.from({ length: 256 }, (_, level) => {
  const position = (level / 256) * (COLOR_STOPS.length - 1);
  const [low, high] = COLOR_STOPS.slice(Math.floor(position));
  return [...low.map((channel, index) => channel + (high[index] - channel) * (position % 1)), 255];
});

/** Returns a value from 0 to 1. The square root keeps small weights visible. */
export const computeIntensity = (weight, maxWeight) => Math.sqrt(Math.min(1, weight / maxWeight));

/** Returns the weight of intensity 1 when "boost" is on. The first token is excluded, as an attention sink. */
export const getBoostedMax = (weightsAfterFirst) => Math.max(1e-3, ...weightsAfterFirst);

/** Draws `map`, [row][col], with one pixel per weight. */
export function drawWeights(canvas, map, boost) {
  const image = new ImageData(map[0].length, map.length);
  map.forEach((row, y) => {
    const maxWeight = boost ? getBoostedMax(row.slice(1)) : 1;
    row.forEach((weight, x) => {
      image.data.set(PALETTE[Math.round(255 * computeIntensity(weight, maxWeight))], 4 * (y * row.length + x));
    });
  });
  Object.assign(canvas, { width: image.width, height: image.height });
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}
