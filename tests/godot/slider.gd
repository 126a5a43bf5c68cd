# Four sliders, each of which must be pushed to its mark. It speaks the protocol of the newer Godot RL Agents plugins.
extends Node

const SLIDERS = 4
const EPISODE_STEPS = 10

var options = {"port": "11008", "env_seed": "0", "odd_one": "-1", "camera": "0"}
var peer = StreamPeerTCP.new()
var sliders = []


func _ready():
	for word in OS.get_cmdline_args():
		if word.begins_with("--") and "=" in word:
			options[word.substr(2).split("=")[0]] = word.split("=")[1]
	seed(int(options["env_seed"]))
	peer.connect_to_host("127.0.0.1", int(options["port"]))
	while peer.get_status() == StreamPeerTCP.STATUS_CONNECTING:
		OS.delay_msec(1)
	peer.set_no_delay(true)
	while peer.get_status() == StreamPeerTCP.STATUS_CONNECTED and serve(parse_json(peer.get_utf8_string())):
		pass
	get_tree().quit()


func serve(request):
	if request == null or request["type"] == "close":
		return false
	match request["type"]:
		"env_info":
			reply(describe())
		"reset":
			sliders = []
			for _number in SLIDERS:
				sliders.append(new_slider())
			reply({"type": "reset", "obs": observations()})
		"action":
			reply(step(request["action"]))
	return true


func reply(message):
	peer.put_utf8_string(to_json(message))


func describe():
	var about = {"type": "env_info", "n_agents": SLIDERS, "observation_space": [], "action_space": []}
	for number in SLIDERS:
		var observed = {"obs": {"space": "box", "size": [2]}}
		if options["camera"] == "1":
			observed["camera_2d"] = {"space": "box", "size": [1, 36, 36]}
		about["observation_space"].append(observed)
		var choices = 4 if number == int(options["odd_one"]) else 3
		about["action_space"].append({"push": {"action_type": "discrete", "size": choices}})
	return about


func new_slider():
	return {"place": 0.0, "mark": rand_range(-1.5, 1.5), "age": 0}


func observations():
	var all = []
	for slider in sliders:
		all.append({"obs": [slider["place"], slider["mark"]]})
		if options["camera"] == "1":
			all[-1]["camera_2d"] = "7f".repeat(36 * 36)
	return all


func step(actions):
	var result = {"type": "step", "reward": [], "done": [], "info": []}
	for number in SLIDERS:
		var slider = sliders[number]
		slider["place"] += 0.3 * (actions[number]["push"] - 1)
		slider["age"] += 1
		result["reward"].append(-abs(slider["place"] - slider["mark"]))
		result["done"].append(slider["age"] == EPISODE_STEPS)
		result["info"].append({"age": slider["age"]})
		if slider["age"] == EPISODE_STEPS:
			sliders[number] = new_slider()
	result["obs"] = observations()
	return result
