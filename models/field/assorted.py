"""Ten simulators with exact posteriors, from orbits and images to networks and rankings."""

import numpy as np
import numpyro.distributions as dist
from scipy.special import erf, gammaln, log_expit, log_ndtr, ndtr

from models.field.problem import Problem, log_normal


def radial_velocity(nights=32):
    """A star's speed on irregular nights, pulled by one planet on an eccentric orbit."""
    design = np.random.default_rng(11)
    time, error = np.sort(design.uniform(-45, 45, nights)), design.uniform(1.5, 4.0, nights)

    def moments(period, amplitude, eccentricity, phase, periastron, offset, jitter):
        e, mean_anomaly = eccentricity, 2 * np.pi * time / period + phase - periastron
        anomaly = mean_anomaly + e * np.sin(mean_anomaly)
        for _ in range(4):  # Newton's method on Kepler's equation
            anomaly -= (anomaly - e * np.sin(anomaly) - mean_anomaly) / (1 - e * np.cos(anomaly))
        cosine, root = np.cos(anomaly), np.sqrt(1 - e**2)
        along = root * cosine * np.cos(periastron) - np.sin(anomaly) * np.sin(periastron)
        return offset + amplitude * root * along / (1 - e * cosine), np.hypot(error, jitter)

    def log_likelihood(data, **p):
        return log_normal(data, *moments(**p)).sum(1)

    prior = {
        "period": dist.LogNormal(3.4, 0.3),
        "amplitude": dist.LogNormal(2.3, 0.6),
        "eccentricity": dist.Uniform(0.0, 0.7),
        "phase": dist.Uniform(0.0, 2 * np.pi),
        "periastron": dist.Uniform(0.0, 2 * np.pi),
        "offset": dist.Normal(0.0, 8.0),
        "jitter": dist.LogNormal(0.7, 0.6),
    }
    truth = {"period": 24.0, "amplitude": 13.0, "eccentricity": 0.35, "phase": 2.2}
    truth |= {"periastron": 4.0, "offset": -3.0, "jitter": 2.5}
    return Problem(prior, lambda rng, p: rng.normal(*moments(**p)), log_likelihood, truth)


def fluorophore(side=11):
    """A camera's photon counts from one molecule, blurred by an astigmatic lens."""
    edges = np.arange(side + 1) - side / 2

    def image(x, y, depth, photons, background):
        across, down = (
            np.diff(ndtr((edges - centre) / (1.1 * np.hypot(1, depth - focus))))
            for centre, focus in ((x, 0.6), (y, -0.6))
        )
        spot = down[..., :, None] * across[..., None, :]
        return background + photons * spot.reshape(*across.shape[:-1], -1)

    def simulator(rng, p):
        return rng.poisson(image(**p)).reshape(side, side)

    def log_likelihood(data, **p):
        mean = image(**p)
        return np.log(mean) @ data.ravel() - mean.sum(1)

    prior = {
        "x": dist.Uniform(-3.0, 3.0),
        "y": dist.Uniform(-3.0, 3.0),
        "depth": dist.Uniform(-1.2, 1.2),
        "photons": dist.LogNormal(6.0, 0.7),
        "background": dist.LogNormal(1.5, 0.6),
    }
    truth = {"x": 1.3, "y": -0.8, "depth": 0.45, "photons": 520.0, "background": 6.0}
    return Problem(prior, simulator, log_likelihood, truth)


def friendships(pupils=26):
    """Who names whom as a friend: a directed network with homophily and reciprocity."""
    design = np.random.default_rng(12)
    group, marks = design.integers(3, size=pupils), design.normal(size=pupils)
    i, j = np.triu_indices(pupils, 1)

    def weights(density, homophily, status, reciprocity):
        base = density + homophily * (group[i] == group[j])
        out, back = base + status * marks[j], base + status * marks[i]
        return np.array([np.zeros_like(out), out, back, out + back + reciprocity])

    def simulator(rng, p):
        state = (weights(**p) + rng.gumbel(size=(4, len(i)))).argmax(0)
        ties = np.zeros((pupils, pupils), int)
        ties[i, j], ties[j, i] = state % 2, state // 2
        return ties

    def log_likelihood(data, **p):
        logs, state = weights(**p), data[i, j] + 2 * data[j, i]
        return logs[state, :, np.arange(len(i))].sum(0) - np.log(np.exp(logs).sum(0)).sum(1)

    prior = {
        "density": dist.Normal(-2.0, 1.0),
        "homophily": dist.Normal(0.5, 0.8),
        "status": dist.Normal(0.0, 0.6),
        "reciprocity": dist.Normal(1.0, 1.2),
    }
    truth = {"density": -2.7, "homophily": 1.1, "status": 0.4, "reciprocity": 1.9}
    return Problem(prior, simulator, log_likelihood, truth)


def alignment(sites=300):
    """DNA of three species (A, G, C, T as 0 to 3) under Kimura's model, with invariant sites."""
    kinds = np.minimum(np.arange(4)[:, None] ^ np.arange(4), 2)  # same, transition, transversion

    def patterns(branches, kappa, invariant):
        slow = np.exp(-4 * branches / (kappa + 2))
        fast = np.exp(-2 * branches * (kappa + 1) / (kappa + 2))
        change = np.stack([1 + slow + 2 * fast, 1 + slow - 2 * fast, 1 - slow], -1)[..., kinds] / 4
        varying = np.einsum("...ra,...rb,...rc->...abc", *np.moveaxis(change, -3, 0))
        constant = np.arange(64) % 21 == 0  # AAA, GGG, CCC and TTT
        return ((1 - invariant) * varying.reshape(*slow.shape[:-1], 64) + invariant * constant) / 4

    def simulator(rng, p):
        return np.column_stack(np.unravel_index(rng.choice(64, sites, p=patterns(**p)), (4, 4, 4)))

    def log_likelihood(data, **p):
        return np.log(patterns(**p)) @ np.bincount(data @ [16, 4, 1], minlength=64)

    prior = {
        "branches": dist.LogNormal(np.full(3, -1.6), 0.8),
        "kappa": dist.LogNormal(1.0, 0.7),
        "invariant": dist.Uniform(0.0, 0.7),
    }
    truth = {"branches": np.array([0.09, 0.22, 0.5]), "kappa": 4.5, "invariant": 0.3}
    return Problem(prior, simulator, log_likelihood, truth)


def reaction_times(trials=150):
    """Each trial's time and correctness, from a race between two diffusions to one threshold."""
    contrast = np.resize([0.25, 0.5, 1.0], trials)

    def drifts(p):
        gain = np.exp(p["sensitivity"] * contrast / 2)
        return p["urgency"] * gain, p["urgency"] / gain

    def simulator(rng, p):
        finish = rng.wald(p["threshold"] / np.array(drifts(p)), p["threshold"] ** 2)
        return {"time": p["delay"] + finish.min(0), "correct": finish.argmax(0)}

    def log_likelihood(data, **p):
        (right, wrong), bound = drifts(p), p["threshold"]
        won, lost = np.where(data["correct"], right, wrong), np.where(data["correct"], wrong, right)
        possible = data["time"] > p["delay"]
        time = np.where(possible, data["time"] - p["delay"], 1.0)
        root = np.sqrt(time)
        density = log_normal(bound, won * time, root) + np.log(bound / time)
        below = log_ndtr((bound - lost * time) / root)
        returned = 2 * lost * bound + log_ndtr(-(bound + lost * time) / root)
        running = below + np.log1p(-np.exp(returned - below))
        return np.where(possible, density + running, -np.inf).sum(1)

    prior = {
        "urgency": dist.LogNormal(0.5, 0.4),
        "sensitivity": dist.Uniform(0.0, 3.0),
        "threshold": dist.LogNormal(0.0, 0.4),
        "delay": dist.Uniform(0.1, 0.5),
    }
    truth = {"urgency": 1.5, "sensitivity": 1.7, "threshold": 1.2, "delay": 0.28}
    return Problem(prior, simulator, log_likelihood, truth)


def reversal_learning(trials=160):
    """A rat's levers and rewards. It learns from wins and losses, and the better lever swaps."""
    chances = np.where((np.arange(trials)[:, None] // 40 + np.arange(2)) % 2, 0.25, 0.75).tolist()

    def log_odds(values, last, p):
        return p["greed"] * (values[1] - values[0]) + p["habit"] * last

    def learn(value, reward, p):
        return value + p["win_rate" if reward else "loss_rate"] * (reward - value)

    def simulator(rng, p):
        values, last, rows = [0.5, 0.5], 0, []
        noises, lucks = rng.logistic(size=trials).tolist(), rng.random(trials).tolist()
        for chance, noise, luck in zip(chances, noises, lucks, strict=True):
            lever = int(noise < log_odds(values, last, p))
            reward = int(luck < chance[lever])
            values[lever], last = learn(values[lever], reward, p), 2 * lever - 1
            rows.append((lever, reward))
        return np.array(rows)

    def log_likelihood(data, **p):
        values, last, total = [0.5, 0.5], 0, 0.0
        for lever, reward in data.tolist():
            total = total + log_expit((2 * lever - 1) * log_odds(values, last, p))
            values[lever], last = learn(values[lever], reward, p), 2 * lever - 1
        return total[:, 0]

    prior = {
        "win_rate": dist.Uniform(0.02, 0.95),
        "loss_rate": dist.Uniform(0.02, 0.95),
        "greed": dist.LogNormal(1.2, 0.6),
        "habit": dist.Normal(0.0, 0.7),
    }
    truth = {"win_rate": 0.5, "loss_rate": 0.2, "greed": 4.5, "habit": 0.4}
    return Problem(prior, simulator, log_likelihood, truth)


def hypocentre(stations=9, degrees=3):
    """P and S arrival times of an earthquake at the edge of a network, with some bad picks."""
    east, north = np.random.default_rng(13).uniform(-30, 30, (2, stations)).repeat(2, axis=1)
    slowness = np.tile([1.0, 1.73], stations)  # relative to the P wave's

    def arrivals(p):
        distance = np.hypot(np.hypot(east - p["east"], north - p["north"]), p["depth"])
        return p["origin"] + slowness * distance / p["speed"]

    def simulator(rng, p):
        errors = p["picking"] * slowness * rng.standard_t(degrees, 2 * stations)
        return (arrivals(p) + errors).reshape(stations, 2)

    def log_likelihood(data, **p):
        errors = (data.ravel() - arrivals(p)) / (p["picking"] * slowness)
        return (-(degrees + 1) / 2 * np.log1p(errors**2 / degrees) - np.log(p["picking"])).sum(1)

    prior = {
        "east": dist.Normal(0.0, 25.0),
        "north": dist.Normal(0.0, 25.0),
        "depth": dist.Uniform(0.0, 30.0),
        "origin": dist.Normal(0.0, 3.0),
        "speed": dist.Uniform(5.0, 7.0),
        "picking": dist.LogNormal(-1.6, 0.6),
    }
    truth = {"east": 27.0, "north": -14.0, "depth": 11.0, "origin": 1.2}
    return Problem(prior, simulator, log_likelihood, truth | {"speed": 5.9, "picking": 0.15})


def species(moths=400):
    """A light trap's catch of each species under Pitman and Yor's urn: ranked, padded with 0."""

    def simulator(rng, p):
        counts, repeats = [], []
        for caught, chance in enumerate(rng.random(moths).tolist()):
            # A species weighs 1 - discount for its first moth, and 1 for each later one.
            point, firsts = chance * (caught + p["diversity"]), len(counts) * (1 - p["discount"])
            if point >= len(repeats) + firsts:
                counts.append(1)
                continue
            later = point - len(repeats)
            kind = repeats[int(point)] if later < 0 else int(later / (1 - p["discount"]))
            counts[kind] += 1
            repeats.append(kind)
        return np.pad(sorted(counts, reverse=True), (0, moths - len(counts)))

    def log_likelihood(data, diversity, discount):
        counts = data[data > 0]
        novel = np.log(diversity + discount * np.arange(len(counts)))
        again = gammaln(counts - discount) - gammaln(1 - discount)
        return (novel + again).sum(1) + (gammaln(diversity) - gammaln(diversity + moths))[:, 0]

    prior = {"diversity": dist.LogNormal(2.0, 1.0), "discount": dist.Uniform(0.0, 0.8)}
    return Problem(prior, simulator, log_likelihood, {"diversity": 9.0, "discount": 0.35})


def transect(length=60.0, width=3.0, largest=12):
    """Whale pods sighted from a ship, by size and distance. Small, far pods are often missed."""
    sizes, edges = np.arange(1, largest + 1), np.linspace(0, width, 7)

    def expected(density, grouping, reach, size_bias):
        shares = grouping**sizes / sizes  # a logarithmic series
        pods = density * shares / shares.sum(-1, keepdims=True)
        scale = (np.sqrt(2) * reach * sizes**size_bias)[..., None]
        strips = np.sqrt(np.pi) * scale * np.diff(erf(edges / scale))  # both sides of the ship
        return length * pods[..., None] * strips

    def log_likelihood(data, **p):
        mean, seen = expected(**p), data > 0
        with np.errstate(divide="ignore"):
            return np.log(mean[:, seen]) @ data[seen] - mean.sum((1, 2))

    prior = {
        "density": dist.LogNormal(-0.5, 0.9),
        "grouping": dist.Uniform(0.2, 0.95),
        "reach": dist.LogNormal(0.0, 0.5),
        "size_bias": dist.Uniform(0.0, 0.8),
    }
    truth = {"density": 0.7, "grouping": 0.75, "reach": 0.7, "size_bias": 0.4}
    return Problem(prior, lambda rng, p: rng.poisson(expected(**p)), log_likelihood, truth)


def rankings(tasters=60, wines=6):
    """Each taster's wines from best to worst: Plackett and Luce's model, with careless tasters."""

    def simulator(rng, p):
        careful = rng.random((tasters, 1)) > p["careless"]
        liking = careful * np.append(0, p["merit"]) + rng.gumbel(size=(tasters, wines))
        return np.argsort(-liking, axis=1)

    def log_likelihood(data, merit, careless):
        worths = np.exp(np.insert(merit, 0, 0, axis=1))[:, data[:, ::-1]]
        careful = (worths / worths.cumsum(2)).prod(2)
        return np.log((1 - careless) * careful + careless * np.exp(-gammaln(wines + 1))).sum(1)

    prior = {"merit": dist.Normal(np.zeros(wines - 1), 1.2), "careless": dist.Uniform(0.0, 0.6)}
    truth = {"merit": np.array([1.4, -0.9, 0.5, 2.0, -0.3]), "careless": 0.2}
    return Problem(prior, simulator, log_likelihood, truth)


PROBLEMS = {
    make.__name__: make
    for make in (
        radial_velocity,
        fluorophore,
        friendships,
        alignment,
        reaction_times,
        reversal_learning,
        hypocentre,
        species,
        transect,
        rankings,
    )
}
