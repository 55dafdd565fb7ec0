// Zooms and pans the editor's image. A point is [x, y] in CSS pixels from the viewport's corner.

const MAX_SCALE = 16;
const FIT_PADDING = 12;

export class Viewport {
  scale = 1;
  #offset = [0, 0];
  #size = { width: 1, height: 1 };
  #element;
  #content;

  /** Positions the element `content` inside `element`, and refits it when that is resized. */
  constructor(element, content) {
    this.#element = element;
    this.#content = content;
    new ResizeObserver(() => this.zoomBy(this.isFitted ? 0 : 1)).observe(element);
  }

  get center() {
    return [this.#element.clientWidth / 2, this.#element.clientHeight / 2];
  }

  /** Shows the whole of an image of `size`. */
  fitImage(size = this.#size) {
    this.#size = size;
    this.zoomBy(0);
  }

  /** Multiplies the scale by `factor`, within its limits. The image stays fixed at `anchor`. */
  zoomBy(factor, anchor = this.center) {
    const { width, height } = this.#size;
    const [innerWidth, innerHeight] = this.center.map((half) => 2 * (half - FIT_PADDING));
    const fitScale = Math.max(1e-4, Math.min(innerWidth / width, innerHeight / height));
    const imagePoint = this.toImagePoint(anchor);
    this.scale = Math.max(fitScale, Math.min(this.scale * factor, MAX_SCALE));
    this.isFitted = this.scale === fitScale;
    this.#offset = anchor.map((value, axis) => value - imagePoint[axis] * this.scale);
    this.panBy([0, 0]);
  }

  /** Moves the image by `delta`. It stays centered on an axis along which it fits. */
  panBy(delta) {
    const lengths = [this.#size.width * this.scale, this.#size.height * this.scale];
    this.#offset = this.center.map((half, axis) => {
      const slack = 2 * half - lengths[axis];
      const offset = this.#offset[axis] + delta[axis];
      return slack > 0 ? slack / 2 : Math.min(FIT_PADDING, Math.max(slack - FIT_PADDING, offset));
    });
    const [left, top, width, height] = [...this.#offset, ...lengths].map((value) => `${value}px`);
    Object.assign(this.#content.style, { left, top, width, height });
  }

  /** Returns the point of a pointer or wheel event. */
  getEventPoint({ clientX, clientY }) {
    const { left, top } = this.#element.getBoundingClientRect();
    return [clientX - left, clientY - top];
  }

  /** Converts `point` to image pixels. */
  toImagePoint(point) {
    return point.map((value, axis) => (value - this.#offset[axis]) / this.scale);
  }
}
