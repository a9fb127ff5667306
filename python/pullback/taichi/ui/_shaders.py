"""The programs that draw, in GLSL 3.30. Each is a vertex shader, a fragment shader and perhaps a geometry shader.

Light is worked out in the camera's coordinates. `projection` gives depths from 0 to 1, with 1 nearest.
"""

_COMMON = """#version 330
uniform mat4 view, projection;
uniform vec2 window;
uniform bool is_orthogonal;

vec4 to_clip(vec3 point) {
    vec4 clip = projection * vec4(point, 1);
    return vec4(clip.xy, 2 * clip.z - clip.w, clip.w);
}
"""

_LIGHT = """
uniform bool is_lit, is_two_sided;
uniform vec3 ambient;
uniform int light_count;
// A row for each: its position, and its colour.
uniform sampler2D lights;
out vec4 result;

vec4 shade(vec4 colour, vec3 point, vec3 normal) {
    if (!is_lit) return vec4(colour.rgb, 1);
    vec3 total = ambient;
    for (int k = 0; k < light_count; ++k) {
        float facing = dot(normal, normalize(texelFetch(lights, ivec2(0, k), 0).xyz - point));
        total += max(is_two_sided ? abs(facing) : facing, 0) * texelFetch(lights, ivec2(1, k), 0).rgb;
    }
    return vec4(colour.rgb * total, colour.a);
}
"""

_VERTICES = """
in vec3 position;
in vec4 colour;
in float radius;
out Vertex { vec3 point; vec4 colour; float radius; } vertex;

void main() {
    vertex.point = (view * vec4(position, 1)).xyz;
    vertex.colour = colour;
    vertex.radius = radius;
}
"""

_FROM_VERTICES = """
layout(triangle_strip, max_vertices = 4) out;
in Vertex { vec3 point; vec4 colour; float radius; } vertices[];

vec2 corner(int k) { return vec2(k & 1, k >> 1) * 2 - 1; }
"""

_CIRCLE_CORNERS = """
layout(points) in;
out vec2 offset;
flat out vec4 tint;

void main() {
    if (!(vertices[0].radius > 0)) return;
    for (int k = 0; k < 4; ++k) {
        offset = corner(k);
        tint = vertices[0].colour;
        gl_Position = to_clip(vertices[0].point + vec3(offset * vertices[0].radius * window.y / window, 0));
        EmitVertex();
    }
}
"""

_CIRCLE = """
in vec2 offset;
flat in vec4 tint;
out vec4 result;

void main() {
    if (dot(offset, offset) > 1) discard;
    result = vec4(tint.rgb, 1);
}
"""

# A square that faces the eye and just covers the sphere.
_SPHERE_CORNERS = """
layout(points) in;
out vec3 point;
flat out vec4 tint, sphere;

void main() {
    vec3 centre = vertices[0].point;
    float radius = vertices[0].radius;
    float spread = is_orthogonal ? 1 : 1 - radius * radius / dot(centre, centre);
    if (!(radius > 0 && spread > 0)) return;
    vec3 ahead = is_orthogonal ? vec3(0, 0, -1) : normalize(centre);
    vec3 right = normalize(cross(ahead, abs(ahead.y) < 0.9 ? vec3(0, 1, 0) : vec3(1, 0, 0)));
    for (int k = 0; k < 4; ++k) {
        point = centre + mat2x3(right, cross(right, ahead)) * corner(k) * radius * inversesqrt(spread);
        tint = vertices[0].colour;
        sphere = vec4(centre, radius);
        gl_Position = to_clip(point);
        EmitVertex();
    }
}
"""

_SPHERE = """
in vec3 point;
flat in vec4 tint, sphere;

void main() {
    vec3 ray = is_orthogonal ? vec3(0, 0, -1) : normalize(point);
    // From the centre to the nearest point of the ray. This form keeps its digits for a small sphere far away.
    vec3 miss = point - sphere.xyz;
    miss -= dot(miss, ray) * ray;
    float inside = sphere.w * sphere.w - dot(miss, miss);
    if (inside < 0) discard;
    vec3 outward = miss - sqrt(inside) * ray;
    vec4 clip = projection * vec4(sphere.xyz + outward, 1);
    gl_FragDepth = clip.z / clip.w;
    result = shade(tint, sphere.xyz + outward, outward / sphere.w);
}
"""

# A line's radius is in pixels.
_LINE_CORNERS = """
layout(lines) in;
out vec4 tint;

void main() {
    vec4 ends[2] = vec4[](to_clip(vertices[0].point), to_clip(vertices[1].point));
    // Behind the eye an end has no place on the screen, so the line is first cut at the near plane.
    vec2 clearance = vec2(ends[0].w - ends[0].z, ends[1].w - ends[1].z);
    if (clearance.x < 0 && clearance.y < 0) return;
    float cut = clearance.x / (clearance.x - clearance.y);
    vec2 part = vec2(clearance.x < 0 ? cut : 0, clearance.y < 0 ? cut : 1);
    ends = vec4[](mix(ends[0], ends[1], part.x), mix(ends[0], ends[1], part.y));
    vec2 along = (ends[1].xy / ends[1].w - ends[0].xy / ends[0].w) * window;
    if (!(length(along) > 0)) return;
    vec2 across = normalize(vec2(-along.y, along.x)) * 2 * vertices[0].radius / window;
    for (int k = 0; k < 4; ++k) {
        vec4 end = ends[k >> 1];
        tint = mix(vertices[0].colour, vertices[1].colour, part[k >> 1]);
        gl_Position = vec4(end.xy + corner(k).x * across * end.w, end.zw);
        EmitVertex();
    }
}
"""

_LINE = """
in vec4 tint;
out vec4 result;

void main() { result = vec4(tint.rgb, 1); }
"""

_MESH_VERTICES = """
in vec3 position, normal;
in vec4 colour;
in mat4 transform;
out vec3 point, outward;
out vec4 tint;

void main() {
    mat4 placed = view * transform;
    mat3 axes = mat3(placed);
    point = (placed * vec4(position, 1)).xyz;
    // The inverse's transpose, but for a positive factor.
    outward = mat3(cross(axes[1], axes[2]), cross(axes[2], axes[0]), cross(axes[0], axes[1])) * normal;
    outward *= determinant(axes) < 0 ? -1 : 1;
    tint = colour;
    gl_Position = to_clip(point);
}
"""

_MESH = """
in vec3 point, outward;
in vec4 tint;

void main() { result = shade(tint, point, length(outward) > 0 ? normalize(outward) : outward); }
"""

# One triangle that covers the window.
_WHOLE_WINDOW = """
out vec2 place;

void main() {
    place = 2 * vec2(gl_VertexID & 1, gl_VertexID >> 1);
    gl_Position = vec4(2 * place - 1, 0, 1);
}
"""

# The image is as `Canvas.rows` gives it.
_BACKDROP = """
uniform sampler2D image, depths;
in vec2 place;
out vec4 result;

void main() {
    result = vec4(texture(image, vec2(place.x, 1 - place.y)).bgr, 1);
    gl_FragDepth = texture(depths, place).r;
}
"""

_WIDGET_VERTICES = """
in vec2 position, place;
in vec4 colour;
out vec2 texel;
out vec4 tint;

void main() {
    texel = place;
    tint = colour;
    gl_Position = vec4((2 * position / window - 1) * vec2(1, -1), 0, 1);
}
"""

_WIDGET = """
uniform sampler2D image;
in vec2 texel;
in vec4 tint;
out vec4 result;

void main() { result = tint * texture(image, texel); }
"""

PROGRAMS = {
    name: [_COMMON + stage for stage in stages]
    for name, stages in {
        "circles": (_VERTICES, _CIRCLE, _FROM_VERTICES + _CIRCLE_CORNERS),
        "spheres": (_VERTICES, _LIGHT + _SPHERE, _FROM_VERTICES + _SPHERE_CORNERS),
        "lines": (_VERTICES, _LINE, _FROM_VERTICES + _LINE_CORNERS),
        "mesh": (_MESH_VERTICES, _LIGHT + _MESH),
        "backdrop": (_WHOLE_WINDOW, _BACKDROP),
        "widgets": (_WIDGET_VERTICES, _WIDGET),
    }.items()
}
