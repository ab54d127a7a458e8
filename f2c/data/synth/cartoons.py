"""Cartoon faces. Shapes, proportions and colours belong to the identity; pose, light and expression to the image."""

import cv2
import numpy as np

TRAITS, CONDITIONS = 30, 19  # uniform random numbers that fix an identity, and one image of it
_FRACTION_BITS = 4
_ANGLES = np.linspace(0, 2 * np.pi, 14, endpoint=False)
_CIRCLE = np.stack([np.cos(_ANGLES), np.sin(_ANGLES)], axis=1)


def _between(uniform: np.ndarray, low: object, high: object) -> np.ndarray:
    return np.asarray(low) + uniform * (np.asarray(high) - np.asarray(low))


def _parts(traits: np.ndarray, conditions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Outlines [n, parts, points, 2] in the square from -1 to 1, and their colours [n, parts, 3], back to front."""
    skin = _between(traits[:, :1], (95, 60, 40), (245, 210, 185)) + _between(traits[:, 1:4], -18, 18)
    hair, iris = _between(traits[:, 4:7], 10, (200, 160, 130)), _between(traits[:, 7:10], 0, 170)
    lips = skin * _between(traits[:, 10:13], (0.6, 0.2, 0.2), (1.0, 0.6, 0.7))
    low, high = zip(
        *((0.50, 0.74), (0.68, 0.88), (-0.25, 0.3), (0.0, 0.22), (-0.1, 0.3), (0.10, 0.32), (-0.25, 0.25)),
        *((0.19, 0.36), (-0.22, -0.02), (0.09, 0.18), (0.05, 0.12), (0.11, 0.22), (0.015, 0.06)),
        *((0.05, 0.15), (0.07, 0.2), (0.13, 0.32), (0.38, 0.55)),
        strict=True,
    )
    shape = _between(traits[:, 13:], low, high).T
    width, height, jaw, hair_width, hair_length, fringe, parting, eye_gap, eye_y, eye_width, eye_height = shape[:11]
    brow_gap, brow_height, nose_width, nose_height, mouth_width, mouth_y = shape[11:]
    yaw, pitch, smile, gape, blink, frown, gaze = _between(conditions[:, :7], -1, 1).T
    zero = np.zeros_like(yaw)

    # Each part: centre x and y, half width, half height, taper, bend, how far it stands out from the head, colour.
    parts = [
        (zero, hair_length - 0.12, width + hair_width, height * 0.85 + hair_length, zero, zero, -0.3, hair),
        (zero, zero + 0.05, width, height, -jaw, zero, 0.0, skin),
        (parting, 0.12 - height, width * 0.8, fringe, zero, zero + 0.12, 0.3, hair),
        (zero, eye_y / 2 + 0.2, nose_width, nose_height, zero + 0.5, zero, 1.4, skin * 0.72),
        (zero, mouth_y, mouth_width * (1 + 0.12 * smile), 0.06 + 0.03 * gape, zero, -0.07 * smile, 1.0, lips),
    ]
    for x in (-eye_gap, eye_gap):
        opening = eye_height * (1 + 0.25 * blink)
        parts += [
            (x, eye_y, eye_width, opening, zero, zero, 1.0, np.full_like(skin, 240)),
            (x + 0.03 * gaze, eye_y, eye_height * 0.75, opening * 0.9, zero, zero, 1.0, iris),
            (x, eye_y - brow_gap + 0.025 * frown, eye_width * 1.15, brow_height, zero, zero + 0.04, 1.0, hair * 0.6),
        ]
    outlines = []
    across, down = _CIRCLE.T[:, :, None]
    for x, y, half_width, half_height, taper, bend, depth, _ in parts:
        xs = x + half_width * across * (1 + taper * down) + 0.13 * depth * yaw
        ys = y + half_height * down + bend * across**2 + 0.07 * depth * pitch
        outlines.append(np.stack([xs.T, ys.T], axis=-1))
    return np.stack(outlines, axis=1), np.stack([part[-1] for part in parts], axis=1)


def draw(traits: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
    """One image [size, size, 3] for each row of `traits` [n, TRAITS], under conditions drawn from `rng`."""
    conditions = rng.random((len(traits), CONDITIONS))
    outlines, colours = _parts(traits, conditions)
    roll, zoom = _between(conditions[:, 7], -0.25, 0.25), _between(conditions[:, 8], 0.85, 1.08)
    turn = np.stack([np.cos(roll), np.sin(roll), -np.sin(roll), np.cos(roll)], axis=1).reshape(-1, 1, 2, 2)
    outlines = outlines @ turn * zoom[:, None, None, None] + _between(conditions[:, None, None, 9:11], -0.1, 0.1)

    side = 2 * size  # drawn large and shrunk, for smooth edges
    corners = ((outlines + 1) * (side / 2 * 2**_FRACTION_BITS)).astype(np.int32)
    canvas, images = np.empty((side, side, 3), np.uint8), np.empty((len(traits), size, size, 3), np.uint8)
    backgrounds = _between(conditions[:, 11:14], 0, 255).tolist()
    for image, background, polygons, fills in zip(images, backgrounds, corners, colours.tolist(), strict=True):
        cv2.rectangle(canvas, (0, 0), (side, side), background, cv2.FILLED)
        for polygon, fill in zip(polygons, fills, strict=True):
            cv2.fillConvexPoly(canvas, polygon, fill, cv2.LINE_8, _FRACTION_BITS)
        cv2.resize(canvas, (size, size), image, interpolation=cv2.INTER_AREA)

    lighting = conditions[:, 14:, None, None, None].astype(np.float32).swapaxes(0, 1)
    level, sideways, downward, warmth, grain = lighting
    ramp = np.linspace(-1, 1, size, dtype=np.float32)
    light = 0.6 + 0.6 * level + 0.6 * (sideways - 0.5) * ramp[:, None] + 0.4 * (downward - 0.5) * ramp[:, None, None]
    lit = images * light * (1 + (warmth - 0.5) * np.array([0.2, 0, -0.2], np.float32))
    lit += (rng.random(images.shape, np.float32) - 0.5) * (30 * grain)
    return lit.clip(0, 255).astype(np.uint8)
